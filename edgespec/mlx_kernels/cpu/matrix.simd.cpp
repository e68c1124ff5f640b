#include "matrix.h"

#include <algorithm>
#include <vector>

#include "dot.h"
#include "factors.h"
#include "fine.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kChunk = 64;  // rows whose blocks stay in the second-level cache together
constexpr int kVectors = kIsa == Isa::avx512 || kIsa == Isa::neon ? 2 : 1;  // of outputs, as the registers allow
constexpr int kAhead = 8;                                                   // blocks between a prefetch and its use

using Sums = float[kPanel];

// One block of kVectors * kLanes outputs. It stays in registers while every row passes by, so further rows cost
// arithmetic only, and that overlaps with the wait for the next weights.
template <int Bits, bool Fp4>
struct WeightBlock {
  using Sum = Dot<Fp4 ? kFp4Bits : Bits>;
  Words codes[kVectors][kSteps];
  Floats scale[kVectors], bias[kVectors];

  EDGESPEC_INLINE WeightBlock(const uint32_t* first, size_t plane_size, const Factors& factors, int lane) {
    EDGESPEC_UNROLL
    for (int v = 0; v < kVectors; ++v, lane += kLanes) {
      Words words[Bits];
      EDGESPEC_UNROLL
      for (int plane = 0; plane < Bits; ++plane) words[plane] = read<Words>(first + plane * plane_size + lane);
      EDGESPEC_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        codes[v][step] = Codes<Bits>::get(words, step);
        if constexpr (Fp4) codes[v][step] = fp4_as_affine(codes[v][step]);
      }
      scale[v] = load(factors.scales + lane);
      bias[v] = load(factors.biases + lane);
      if constexpr (Sum::kOffset != 0) bias[v] = fma(scale[v], splat(Sum::kOffset), bias[v]);
    }
  }

  template <int Rows>
  EDGESPEC_INLINE void apply(const Block* x, float* sums) const {
    Sum dots[Rows][kVectors];
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      EDGESPEC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        EDGESPEC_UNROLL
        for (int v = 0; v < kVectors; ++v) dots[row][v].add(codes[v][step], x[row].codes + 4 * step, step);
      }
    }
    EDGESPEC_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats x_scale = splat(x[row].scale), x_sum = splat(x[row].sum);
      EDGESPEC_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* sum = sums + row * kPanel + v * kLanes;
        store(sum, fma(bias[v], x_sum, fma(to_floats(dots[row][v].total()), scale[v] * x_scale, load(sum))));
      }
    }
  }
};

template <int Bits>
EDGESPEC_INLINE void prefetch(const uint32_t* words, size_t plane_size) {
  EDGESPEC_UNROLL
  for (int line = 0; line < 2 * Bits; ++line) {
    __builtin_prefetch(words + kAhead * kPanel + line / 2 * plane_size + line % 2 * kPanel / 2);
  }
}

#if defined(EDGESPEC_ISA_avx2)

template <int Blocks>
void fine_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
  const size_t plane_size = matrix.plane_size();
  const int blocks = matrix.blocks(), group_blocks = matrix.group / kBlock;
  const uint32_t* words = matrix.codes_at(panel, 0);
  size_t group = size_t(panel) * matrix.groups();
  Factors factors;
  for (int block = 0; block < blocks; block += Blocks, words += Blocks * kPanel) {
    if ((block & (group_blocks - 1)) == 0) factors.load_group(matrix, group++);
    const FineWeights<Blocks> weights{words, plane_size, factors, block % 2};
    weights.apply(x.fine + size_t(block / 2) * x.rows + first_row, rows, sums[0]);
  }
}

#endif

template <int Bits, bool Fp4>
void block_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
  const size_t plane_size = matrix.plane_size(), stride = x.rows;
  const int blocks = matrix.blocks(), group_blocks = matrix.group / kBlock;
  const uint32_t* words = matrix.codes_at(panel, 0);
  const Block* inputs = x.blocks + first_row;
  size_t group = size_t(panel) * matrix.groups();
  Factors factors;
  for (int block = 0; block < blocks; ++block, words += kPanel, inputs += stride) {
    prefetch<Bits>(words, plane_size);
    if ((block & (group_blocks - 1)) == 0) factors.load_group(matrix, group++);
    for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
      const WeightBlock<Bits, Fp4> weights(words, plane_size, factors, lane);
      int row = 0;
      for (; row + 4 <= rows; row += 4) weights.template apply<4>(inputs + row, sums[row] + lane);
      if (rows & 2) weights.template apply<2>(inputs + row, sums[row] + lane);
      if (rows & 1) weights.template apply<1>(inputs + rows - 1, sums[rows - 1] + lane);
    }
  }
}

void quantized_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
  std::memset(sums, 0, rows * sizeof(Sums));
  if (matrix.exponents) return block_panel<4, true>(matrix, panel, x, first_row, rows, sums);
#if defined(EDGESPEC_ISA_avx2)
  const auto fine = matrix.group == kBlock ? fine_panel<1> : fine_panel<2>;
  if (reads_finely(kIsa, matrix.bits)) return fine(matrix, panel, x, first_row, rows, sums);
#endif
  with_bits(matrix.bits, [&]<int Bits> {
    if constexpr (!reads_finely(kIsa, Bits)) block_panel<Bits, false>(matrix, panel, x, first_row, rows, sums);
  });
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
  float_tiles<F, 2 * kVectors>(matrix, panel, x.row(first_row), rows, sums);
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
#if defined(EDGESPEC_ISA_avx2)
  if (x.fine) quantize_finely(x, row);
#endif
  if (!x.blocks) return;
  for (int index = 0; index < x.width / kBlock; ++index) {
    const float* values = x.row(row) + index * kBlock;
    Block& block = x.blocks[size_t(index) * x.rows + row];
    const float scale = largest_size(values, kBlock) * (1.f / 127), inverse = scale > 1e-30f ? 1 / scale : 0;
    Ints sum{};
    for (int i = 0; i < kBlock; i += kLanes) {
      const Ints codes = rounded(load(values + i) * inverse);
      write(block.codes + i, low_bytes(codes));
      sum += codes;
    }
    block.scale = scale;
    block.sum = scale * reduce(sum, plus);
  }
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
