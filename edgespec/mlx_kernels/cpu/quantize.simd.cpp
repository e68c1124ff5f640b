// Quantizing weights to MLX's affine format, with less error than taking each group's range as it is.
#include <limits>

#include "matrix.h"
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

Floats squared_error(const Grids& grids, const float* weights, int count, float top) {
  const Floats inverse = inverse_of(grids.scale), start = -grids.bias * inverse;
  Floats errors[2] = {};
  for (int i = 0; i < count; i += 2) {
    for (int j = 0; j < 2; ++j) {
      const Floats steps = fma(splat(weights[i + j]), inverse, start), miss = steps - code_of(steps, splat(top));
      errors[j] = fma(miss, miss, errors[j]);
    }
  }
  return (errors[0] + errors[1]) * grids.scale * grids.scale;
}

// The least-squares line through the codes that the grids give.
Grids refit(const Grids& grids, const float* weights, int count, float top) {
  const Floats inverse = inverse_of(grids.scale), start = -grids.bias * inverse;
  Floats codes{}, squares{}, products{}, total{};
  for (int i = 0; i < count; ++i) {
    const Floats weight = splat(weights[i]), code = code_of(fma(weight, inverse, start), splat(top));
    codes += code, total += weight;
    squares = fma(code, code, squares), products = fma(code, weight, products);
  }
  const Floats spread = squares * float(count) - codes * codes;
  const Floats scale = spread > 0 ? (products * float(count) - codes * total) / spread : grids.scale;
  return {scale, (total - scale * codes) / float(count)};
}

// The best grid, in every lane.
Grids search(const float* weights, int count, int bits, Format format) {
  Floats lows = load(weights), highs = lows;
  for (int i = kLanes; i < count; i += kLanes)
    lows = smaller(lows, load(weights + i)), highs = larger(highs, load(weights + i));
  const float low = reduce(lows, smaller), high = reduce(highs, larger), top = (1 << bits) - 1,
              step = (high - low) / top;
  // How far each end of the range moves inwards, in steps.
  static constexpr float kLowCuts[kCandidates] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
  static constexpr float kHighCuts[kCandidates] = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
  auto cut = [&](const float* cuts) {
    return (bits < 8 ? load(cuts) * 0.3f - 0.1f : load(cuts) * 0.7f - 1.4f) * step;
  };

  Grids best{splat(step), splat(low)};
  float least = std::numeric_limits<float>::infinity();
  for (int first = 0; first < kCandidates; first += kLanes) {
    const Floats bias = low + cut(kLowCuts + first);
    Grids grids{(high - cut(kHighCuts + first) - bias) / top, bias};
    // At 8 bits, rounding the scale for storage would undo the fit.
    for (int pass = 0; bits < 8 && pass < 2; ++pass) grids = refit(grids, weights, count, top);
    grids = {rounded(grids.scale, format), rounded(grids.bias, format)};
    const Floats errors = squared_error(grids, weights, count, top);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (errors[lane] < least) least = errors[lane], best = {splat(grids.scale[lane]), splat(grids.bias[lane])};
    }
  }
  return best;
}

}  // namespace

template <>
void quantize_groups<kIsa>(Numbers weights, int count, int group, int bits, const Unpacked& to) {
  auto* bytes = reinterpret_cast<uint8_t*>(to.codes);
  for (int index = 0; index < count; ++index) {
    float values[kMaxGroup];
    for (int i = 0; i < group; i += kLanes) store(values + i, load(weights + (index * group + i)));
    const Grids grid = search(values, group, bits, to.scales.format);
    store(to.scales + index, grid.scale, 1);
    store(to.biases + index, grid.bias, 1);
    const Floats inverse = inverse_of(grid.scale), top = splat((1 << bits) - 1);
    for (int i = 0; i < group; i += kLanes, bytes += kLanes * bits / 8) {
      const Ints codes = __builtin_convertvector(code_of((load(values + i) - grid.bias) * inverse, top), Ints);
      if (bits == 8) {
        write(bytes, low_bytes(codes));
      } else if (bits == 6) {
        for (int lane = 0; lane < kLanes; lane += 4) {
          const int four = codes[lane] | codes[lane + 1] << 6 | codes[lane + 2] << 12 | codes[lane + 3] << 18;
          std::memcpy(bytes + lane / 4 * 3, &four, 3);
        }
      } else {
        const auto pairs = Vector<uint64_t, kLanes / 2>(codes);
        write(bytes, __builtin_convertvector(pairs | pairs >> 28, Vector<uint8_t, kLanes / 2>));
      }
    }
  }
}

}  // namespace edgespec
