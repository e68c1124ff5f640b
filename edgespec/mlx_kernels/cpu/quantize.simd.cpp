#include "quantize.h"

#include <limits>

#include "simd.h"

namespace edgespec {
namespace {

constexpr int kMaxGroup = 128;
constexpr int kCandidates = 16;

// A lane is one candidate for a group's scale and bias.
struct Grids {
  Floats scale, bias;
};

// A grid is judged as it will be stored.
Floats rounded(Floats values, Format format) {
  Floats stored;
  store({&stored, format}, values);
  return load({&stored, format});
}

Floats inverse_of(Floats scale) { return scale > 1e-30f ? 1 / scale : Floats{}; }

EDGESPEC_INLINE Floats code_of(Floats steps, Floats top) { return nearest(smaller(larger(steps, Floats{}), top)); }

struct Group {
  float weights[kMaxGroup];
  const float* importance;
  int count;
  float top;  // the largest code
};

Floats squared_error(const Grids& grids, const Group& group) {
  const Floats inverse = inverse_of(grids.scale), start = -grids.bias * inverse;
  Floats errors[2] = {};
  for (int i = 0; i < group.count; i += 2) {
    for (int j = 0; j < 2; ++j) {
      const Floats steps = fma(splat(group.weights[i + j]), inverse, start);
      const Floats miss = steps - code_of(steps, splat(group.top));
      errors[j] = fma(miss * group.importance[i + j], miss, errors[j]);
    }
  }
  return (errors[0] + errors[1]) * grids.scale * grids.scale;
}

// The weighted least-squares line through the codes that the grids give.
Grids refit(const Grids& grids, const Group& group) {
  const Floats inverse = inverse_of(grids.scale), start = -grids.bias * inverse;
  Floats codes{}, squares{}, products{}, weights{}, total{};
  for (int i = 0; i < group.count; ++i) {
    const Floats weight = splat(group.weights[i]), importance = splat(group.importance[i]);
    const Floats code = code_of(fma(weight, inverse, start), splat(group.top)), counted = code * importance;
    codes += counted, total += importance, weights = fma(weight, importance, weights);
    squares = fma(counted, code, squares), products = fma(counted, weight, products);
  }
  const Floats spread = squares * total - codes * codes;
  const Floats scale = spread > 0 ? (products * total - codes * weights) / spread : grids.scale;
  return {scale, (weights - scale * codes) / total};
}

// The best grid, in every lane.
Grids search(const Group& group, int bits, Format format) {
  const float* weights = group.weights;
  Floats lows = load(weights), highs = lows;
  for (int i = kLanes; i < group.count; i += kLanes)
    lows = smaller(lows, load(weights + i)), highs = larger(highs, load(weights + i));
  const float low = reduce(lows, smaller), high = reduce(highs, larger), step = (high - low) / group.top;
  // How far each end of the range moves inwards, in steps.
  static constexpr float kLowCuts[kCandidates] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
  static constexpr float kHighCuts[kCandidates] = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
  auto cut = [&](const float* cuts) { return (bits < 8 ? load(cuts) * 0.6f - 0.3f : load(cuts) * 0.7f - 1.4f) * step; };

  Grids best{splat(step), splat(low)};
  float least = std::numeric_limits<float>::infinity();
  for (int first = 0; first < kCandidates; first += kLanes) {
    const Floats bias = low + cut(kLowCuts + first);
    Grids grids{(high - cut(kHighCuts + first) - bias) / group.top, bias};
    // At 8 bits, rounding the scale for storage would undo the fit.
    if (bits < 8) grids = refit(grids, group);
    grids = {rounded(grids.scale, format), rounded(grids.bias, format)};
    const Floats errors = squared_error(grids, group);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (errors[lane] < least) least = errors[lane], best = {splat(grids.scale[lane]), splat(grids.bias[lane])};
    }
  }
  return best;
}

// In MLX's words the codes follow each other, from the lowest bit on. So eight of them fill `bits` bytes.
void write_codes(const Grids& grid, const Group& group, int bits, uint8_t* bytes) {
  uint8_t codes[kMaxGroup];
  const Floats inverse = inverse_of(grid.scale);
  for (int i = 0; i < group.count; i += kLanes) {
    write(codes + i, low_bytes(rounded(code_of((load(group.weights + i) - grid.bias) * inverse, splat(group.top)))));
  }
  for (int first = 0; first < group.count; first += 8) {
    uint64_t eight = 0;
    for (int i = 0; i < 8; ++i) eight |= uint64_t(codes[first + i]) << i * bits;
    for (int i = 0; i < bits; ++i) *bytes++ = eight >> i * 8;
  }
}

}  // namespace

template <>
void quantize_weights<kIsa>(const Quantizing& matrix, size_t row, const float* importance) {
  Group group{.count = matrix.group, .top = float((1 << matrix.bits) - 1)};
  for (int index = 0; index < matrix.groups(); ++index) {
    const size_t at = row * matrix.groups() + index, first = at * group.count;
    for (int i = 0; i < group.count; i += kLanes) store(group.weights + i, load(matrix.weights + (first + i)));
    group.importance = importance + index * group.count;
    const Grids grid = search(group, matrix.bits, matrix.scales.format);
    store(matrix.scales + at, grid.scale, 1);
    store(matrix.biases + at, grid.bias, 1);
    write_codes(grid, group, matrix.bits, reinterpret_cast<uint8_t*>(matrix.codes + first / 32 * matrix.bits));
  }
}

}  // namespace edgespec
