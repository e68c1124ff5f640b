// Quantized weights times blocks of int8 inputs, on every instruction set but AVX2. For matrix.simd.cpp only.
#pragma once

#include <algorithm>

#include "dot.h"
#include "factors.h"
#include "matrix.h"

namespace edgespec {
namespace {

constexpr int kVectors = kManyRegisters ? 2 : 1;  // of outputs
constexpr int kAhead = 8;                         // blocks between a prefetch and its use

void quantize_inputs(const Activations& x, int row) {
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
      EDGESPEC_UNROLL
      for (int v = 0; v < kVectors; ++v) add_scaled(dots[row][v].total(), x[row], v, sums + row * kPanel);
    }
  }

#if defined(EDGESPEC_ISA_i8mm)
  // One instruction takes two rows times two outputs, eight inputs deep. Its sums are those of `apply`, to the bit.
  EDGESPEC_INLINE void apply_to_pairs(const Block* x, int rows, float* sums) const {
    int8x16_t outputs[kSteps / 2][kVectors][2];
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      EDGESPEC_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        outputs[step / 2][v][0] = Sum::as_signed(vzip1q_u32(codes[v][step], codes[v][step + 1]));
        outputs[step / 2][v][1] = Sum::as_signed(vzip2q_u32(codes[v][step], codes[v][step + 1]));
      }
    }
    for (int row = 0; row < rows; row += 2) {
      const Block &first = x[row], &second = x[std::min(row + 1, rows - 1)];
      Ints squares[kVectors][2] = {};
      EDGESPEC_UNROLL
      for (int i = 0; i < kSteps / 2; ++i) {
        const int8x16_t inputs = vcombine_s8(vld1_s8(first.codes + 8 * i), vld1_s8(second.codes + 8 * i));
        EDGESPEC_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          squares[v][0] = vmmlaq_s32(squares[v][0], inputs, outputs[i][v][0]);
          squares[v][1] = vmmlaq_s32(squares[v][1], inputs, outputs[i][v][1]);
        }
      }
      EDGESPEC_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64x2_t left = int64x2_t(squares[v][0]), right = int64x2_t(squares[v][1]);
        add_scaled(Ints(vzip1q_s64(left, right)), first, v, sums + row * kPanel);
        if (row + 1 < rows) add_scaled(Ints(vzip2q_s64(left, right)), second, v, sums + (row + 1) * kPanel);
      }
    }
  }
#endif

  EDGESPEC_INLINE void apply_to_rows(const Block* x, int rows, float* sums) const {
#if defined(EDGESPEC_ISA_i8mm)
    if (rows > 1) return apply_to_pairs(x, rows, sums);
#endif
    int row = 0;
    for (; row + 4 <= rows; row += 4) apply<4>(x + row, sums + row * kPanel);
    if (rows & 2) apply<2>(x + row, sums + row * kPanel);
    if (rows & 1) apply<1>(x + rows - 1, sums + (rows - 1) * kPanel);
  }

  EDGESPEC_INLINE void add_scaled(Ints dots, const Block& x, int v, float* sums) const {
    float* sum = sums + v * kLanes;
    store(sum, fma(bias[v], splat(x.sum), fma(to_floats(dots), scale[v] * splat(x.scale), load(sum))));
  }
};

template <int Bits>
EDGESPEC_INLINE void prefetch(const uint32_t* words, size_t plane_size) {
  EDGESPEC_UNROLL
  for (int line = 0; line < 2 * Bits; ++line) {
    __builtin_prefetch(words + kAhead * kPanel + line / 2 * plane_size + line % 2 * kPanel / 2);
  }
}

// The sums begin as zeros.
template <int Bits, bool Fp4>
void multiply_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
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
      WeightBlock<Bits, Fp4>(words, plane_size, factors, lane).apply_to_rows(inputs, rows, sums[0] + lane);
    }
  }
}

}  // namespace
}  // namespace edgespec
