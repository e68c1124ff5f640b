#include "matrix.h"

#include <algorithm>
#include <vector>

#include "factors.h"
#include "threads.h"

#if defined(EDGESPEC_ISA_avx2)
#include "runs.h"
#else
#include "blocks.h"
#endif

namespace edgespec {
namespace {

void quantized_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
  std::memset(sums, 0, rows * sizeof(Sums));
  if (matrix.exponents) return multiply_panel<4, true>(matrix, panel, x, first_row, rows, sums);
  with_bits(matrix.bits, [&]<int Bits> { multiply_panel<Bits, false>(matrix, panel, x, first_row, rows, sums); });
}

// Rows of x times four outputs that lie far apart, and so are four streams.
template <Format F, int Rows>
void float_tile(const Matrix& matrix, int first_output, const float* x, float* sums) {
  constexpr int kOutputs = 4, kApart = kPanel / kOutputs;
  const int inputs = matrix.inputs;
  const void* weights[kOutputs];
  for (int i = 0; i < kOutputs; ++i) {
    weights[i] = (matrix.weights + ptrdiff_t(std::min(first_output + i * kApart, matrix.outputs - 1)) * inputs).data;
  }
  Floats totals[Rows][kOutputs] = {};
  auto add = [&](int at, int count) __attribute__((always_inline)) {
    Floats values[Rows];
    EDGESPEC_UNROLL
    for (int row = 0; row < Rows; ++row) values[row] = load(x + row * inputs + at, count);
    EDGESPEC_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      const Numbers from = Numbers{weights[i], F} + at;
      __builtin_prefetch((from + 512).data);
      const Floats weight = load(from, count);
      EDGESPEC_UNROLL
      for (int row = 0; row < Rows; ++row) totals[row][i] = fma(weight, values[row], totals[row][i]);
    }
  };
  int at = 0;
  for (; at + kLanes <= inputs; at += kLanes) add(at, kLanes);
  if (at < inputs) add(at, inputs - at);
  EDGESPEC_UNROLL
  for (int i = 0; i < Rows * kOutputs; ++i) {
    sums[i / kOutputs * kPanel + i % kOutputs * kApart] = reduce(totals[i / kOutputs][i % kOutputs], plus);
  }
}

// Tiles of `Rows` rows, and then of fewer. Choosing a tile through a pointer is miscompiled by GCC 12.
template <Format F, int Rows>
void float_tiles(const Matrix& matrix, int panel, const float* x, int rows, Sums* sums) {
  for (; rows >= Rows; rows -= Rows, x += Rows * matrix.inputs, sums += Rows) {
    for (int lane = 0; lane < kPanel / 4; ++lane) float_tile<F, Rows>(matrix, panel * kPanel + lane, x, *sums + lane);
  }
  if constexpr (Rows > 1) float_tiles<F, Rows / 2>(matrix, panel, x, rows, sums);
}

template <Format F>
void float_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
  float_tiles<F, kManyRegisters ? 4 : 2>(matrix, panel, x.row(first_row), rows, sums);
}

void run_task(const Activations& x, const Product& product, int task) {
  const Matrix& matrix = *product.matrix;
  const int panels = ceil_div(product.outputs, kPanel), column = task % panels * kPanel;
  const int first = task / panels * kChunk, rows = std::min(kChunk, product.rows - first);
  const Format format = matrix.weights.format;
  const auto compute = matrix.bits              ? quantized_panel
                       : format == Format::bf16 ? float_panel<Format::bf16>
                       : format == Format::f16  ? float_panel<Format::f16>
                                                : float_panel<Format::f32>;
  alignas(kCacheLine) Sums sums[kChunk];
  compute(matrix, (product.first_output + column) / kPanel, x, product.first_row + first, rows, sums);

  for (int row = 0; row < rows; ++row) {
    float* out = product.out + size_t(first + row) * product.outputs + column;
    for (int lane = 0, left = product.outputs - column; lane < kPanel && left > 0; lane += kLanes, left -= kLanes) {
      Floats value = load(sums[row] + lane);
      if (matrix.bias) value += load(matrix.bias + (product.first_output + column + lane), left);
      if (product.accumulate) value += load(out + lane, left);
      store(out + lane, value, left);
    }
  }
}

}  // namespace

template <>
void multiply<kIsa>(const Activations& x, std::span<const Product> products) {
  std::vector<int> starts(products.size() + 1);
  for (size_t i = 0; i < products.size(); ++i) {
    starts[i + 1] = starts[i] + ceil_div(products[i].outputs, kPanel) * ceil_div(products[i].rows, kChunk);
  }
  parallel_for(starts.back(), [&](int task) {
    const size_t i = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    run_task(x, products[i], task - starts[i]);
  });
}

template <>
void quantize_row<kIsa>(const Activations& x, int row) {
  quantize_inputs(x, row);
}

template <>
void look_up<kIsa>(const Matrix& matrix, int row, float* out) {
  if (!matrix.bits) {
    const Numbers from = matrix.weights + ptrdiff_t(row) * matrix.inputs;
    for (int i = 0; i < matrix.inputs; i += kLanes)
      store(out + i, load(from + i, matrix.inputs - i), matrix.inputs - i);
    return;
  }
  const int panel = row / kPanel, lane = row % kPanel;
  const size_t plane_size = matrix.plane_size();
  Factors factors;
  for (int block = 0; block < matrix.blocks(); ++block) {
    factors.load_group(matrix, size_t(panel) * matrix.groups() + block * kBlock / matrix.group);
    uint8_t codes[kBlock];
    with_bits(matrix.bits, [&]<int Bits> {
      uint32_t words[Bits];
      for (int plane = 0; plane < Bits; ++plane)
        words[plane] = matrix.codes_at(panel, block)[plane * plane_size + lane];
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t four = Codes<Bits>::get(words, step);
        write(codes + 4 * step, matrix.exponents ? fp4_as_affine(Words{four})[0] : four);
      }
    });
    for (uint8_t code : codes) *out++ = code * factors.scales[lane] + factors.biases[lane];
  }
}

}  // namespace edgespec
