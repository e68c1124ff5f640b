// Quantized weights times byte inputs on AVX2, which has no dot product of bytes. For matrix.simd.cpp only.
//
// AVX2 sums products of bytes in 16 bits, which two of them can overflow, and widening a sum costs as much as making
// it. So the inputs that meet in a 16-bit lane are scaled to fit it with any weights, and the multiplication that
// widens their sum also undoes that scale. Few inputs share a scale, which wins back most of what the fitting loses.
#pragma once

#include <algorithm>

#include "factors.h"
#include "matrix.h"
#include "simd.h"

namespace edgespec {
namespace {

// The runs that are summed before a lane is widened. Any sixteen bytes times narrow codes fit it.
constexpr int runs_in_lane(bool wide) { return wide ? 1 : 2; }

// Limits for wide codes, which leave room for rounding to add a half to each input.
constexpr int kMiddleCode = 128;            // is taken from 8-bit codes, so that sums lie around zero
constexpr float kLargestInput = 127;        // and sum of two neighbours, which times 255 does not saturate
constexpr float kLargestLane = 248;         // the sum of its inputs' sizes, which times kMiddleCode is below 2^15
constexpr float kLargestMultiplier = 4096;  // eight lanes' sums times this are below 2^31

EDGESPEC_INLINE Floats sizes_of(Floats values) { return Floats(Words(values) & 0x7fffffff); }

// Compares sizes as integers, so that a NaN wins and reaches the result.
EDGESPEC_INLINE Floats larger_size(Floats a, Floats b) { return Floats(larger(Ints(a), Ints(b))); }

template <class V>
EDGESPEC_INLINE V neighbours(V values) {
  return V(_mm256_permute_ps(__m256(values), 0b10'11'00'01));
}

// Combines the inputs that share a 16-bit lane, which are 0, 1, 4 and 5, or else the others. Each gets the result.
template <class V, class Combine>
EDGESPEC_INLINE V over_lane(V values, Combine combine) {
  const V pairs = combine(values, neighbours(values));
  return combine(pairs, V(_mm256_permute2f128_ps(__m256(pairs), __m256(pairs), 1)));
}

// For each input of the runs that are summed together, the smallest step between codes at which its lane fits.
template <bool Wide>
EDGESPEC_INLINE Floats smallest_steps(const float* values) {
  Floats largest{}, sum{};
  for (int i = 0; i < runs_in_lane(Wide) * kRun; i += kLanes) {
    const Floats x = load(values + i);
    largest = larger_size(largest, sizes_of(x));
    if (Wide) largest = larger_size(largest, sizes_of(x + neighbours(x)));
    sum += sizes_of(x);
  }
  const Floats steps = over_lane(largest, larger_size) * (1 / kLargestInput);
  return Wide ? larger_size(steps, over_lane(sum, plus) * (1 / kLargestLane)) : steps;
}

// `inverse` is that of the row's scale. Returns the sum of the rounded inputs, in scales.
EDGESPEC_INLINE int quantize_run(const float* values, Floats steps, float inverse, Run& run) {
  const Floats multipliers = smaller(splat(kLargestMultiplier), larger(splat(1), _mm256_ceil_ps(steps * inverse)));
  const Floats to_codes = inverse / multipliers;
  const Ints first = rounded(load(values) * to_codes), second = rounded(load(values + kLanes) * to_codes);
  write(run.codes, low_bytes(first));
  write(run.codes + kLanes, low_bytes(second));
  const Words sums = over_lane(Words(first) + Words(second), plus), whole = Words(rounded(multipliers));
  for (int lane = 0; lane < 2; ++lane) {
    run.offsets[lane] = -kMiddleCode * sums[2 * lane];
    run.multipliers[lane] = whole[2 * lane];
  }
  return sums[0] * whole[0] + sums[2] * whole[2];
}

// The blocks of the row lie `stride` apart.
template <bool Wide>
void quantize_runs(const float* values, int width, RunBlock* blocks, size_t stride) {
  Floats largest{};
  for (int i = 0; i < width; i += runs_in_lane(Wide) * kRun)
    largest = larger_size(largest, smallest_steps<Wide>(values + i));
  const float scale = std::bit_cast<float>(reduce(Ints(largest), larger)) / kLargestMultiplier;
  const float inverse = scale > 1e-36f ? 1 / scale : 0;
  for (int index = 0, earlier = 0; index < width / kBlock; ++index, values += kBlock) {
    RunBlock& block = blocks[index * stride];
    int sum = 0;
    for (int run = 0; run < 2; ++run) {
      const Floats steps = smallest_steps<Wide>(values + run / runs_in_lane(Wide) * kRun);
      sum += quantize_run(values + run * kRun, steps, inverse, block.runs[run]);
    }
    block.scale = scale, block.sums[0] = sum, block.sums[1] = earlier + sum;
    earlier = sum;
  }
}

void quantize_inputs(const Activations& x, int row) {
  if (x.wide) quantize_runs<true>(x.row(row), x.width, x.wide + row, x.rows);
  if (x.narrow) quantize_runs<false>(x.row(row), x.width, x.narrow + row, x.rows);
}

using Shorts = Vector<uint16_t, 2 * kLanes>;

EDGESPEC_INLINE __m256i in_every_word(const void* word) { return _mm256_set1_epi32(read<int32_t>(word)); }

constexpr int kWidth = 2;  // vectors of outputs, as the registers allow

// One run of kWidth vectors of outputs. It stays in registers while every row passes by, so further rows cost
// arithmetic only, and that overlaps with the wait for the next weights.
template <int Bits, bool Fp4>
struct RunWeights {
  static constexpr int kRunSteps = kSteps / 2;
  static constexpr int kAhead = Bits == 8 ? 4 : 8;  // blocks between a prefetch and its use
  Words codes[kRunSteps][kWidth];

  // The first or second run of a block. Each prefetches half of its planes: asking for more at once would stall.
  EDGESPEC_INLINE RunWeights(const uint32_t* first, size_t plane_size, int run) {
    EDGESPEC_UNROLL
    for (int plane = run * Bits / 2; plane < (run + 1) * Bits / 2; ++plane) {
      __builtin_prefetch(first + plane * plane_size + kAhead * kPanel);
    }
    EDGESPEC_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      Words words[Bits];
      EDGESPEC_UNROLL
      for (int plane = 0; plane < Bits; ++plane) words[plane] = read<Words>(first + plane * plane_size + v * kLanes);
      EDGESPEC_UNROLL
      for (int step = 0; step < kRunSteps; ++step) {
        Words four = Codes<Bits>::get(words, run * kRunSteps + step);
        if constexpr (Fp4) four = fp4_as_affine(four);
        asm("" : "+x"(four));  // or the compiler reads it again for each row
        codes[step][v] = four;
      }
    }
  }

  // A sum may wrap around on its way, but it ends within 16 bits.
  EDGESPEC_INLINE void add_products(const Run& run, Shorts (&sums)[kWidth]) const {
    EDGESPEC_UNROLL
    for (int step = 0; step < kRunSteps; ++step) {
      const __m256i inputs = in_every_word(run.codes + 4 * step);
      EDGESPEC_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        Shorts sum = sums[v] + Shorts(_mm256_maddubs_epi16(__m256i(codes[step][v]), inputs));
        asm("" : "+x"(sum));  // or the compiler puts off the additions and runs out of registers
        sums[v] = sum;
      }
    }
  }
};

// Adds the products of `Blocks` blocks, which share their factors, to the sums of kWidth vectors of outputs.
template <int Bits, bool Fp4, int Blocks>
EDGESPEC_INLINE void multiply_blocks(const uint32_t* words, size_t plane_size, const Factors& factors, int lane,
                                     const RunBlock* x, size_t stride, int rows, Sums* sums) {
  constexpr int kRuns = runs_in_lane(is_wide(Bits, Fp4));
  Shorts unwidened[kChunk][kWidth];
  Ints totals[kChunk][kWidth];
  Floats scales[kWidth], biases[kWidth];
  EDGESPEC_UNROLL
  for (int run = 0; run < 2 * Blocks; ++run) {
    const bool goes_on = run % kRuns > 0, widens = (run + 1) % kRuns == 0, last = run + 1 == 2 * Blocks;
    const RunWeights<Bits, Fp4> weights(words + run / 2 * kPanel + lane, plane_size, run % 2);
    EDGESPEC_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      scales[v] = load(factors.scales + lane + v * kLanes), biases[v] = load(factors.biases + lane + v * kLanes);
      if (Bits == 8) biases[v] = fma(scales[v], splat(kMiddleCode), biases[v]);
    }
    for (int row = 0; row < rows; ++row) {
      const RunBlock& block = x[run / 2 * stride + row];
      const Run& inputs = block.runs[run % 2];
      const Shorts offsets = Bits == 8 ? Shorts(in_every_word(inputs.offsets)) : Shorts{};
      Shorts shorts[kWidth] = {offsets, offsets};
      weights.add_products(inputs, shorts);
      const __m256i multipliers = in_every_word(inputs.multipliers);
      const Floats x_sum = splat(block.sums[Blocks - 1]);
      EDGESPEC_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        if (goes_on) shorts[v] += unwidened[row][v];
        Ints total = Ints(_mm256_madd_epi16(__m256i(shorts[v]), multipliers));
        if (run >= kRuns) total += totals[row][v];
        float* sum = sums[row] + lane + v * kLanes;
        if (last) {
          store(sum, fma(biases[v], x_sum, fma(to_floats(total), scales[v], load(sum))));
        } else if (widens) {
          totals[row][v] = total;
        } else {
          unwidened[row][v] = shorts[v];
        }
      }
    }
  }
}

template <int Bits, bool Fp4, int Blocks>
void multiply_panel_by(const Matrix& matrix, int panel, const RunBlock* x, size_t stride, int rows, Sums* sums) {
  const size_t plane_size = matrix.plane_size();
  const int blocks = matrix.blocks(), group_blocks = matrix.group / kBlock;
  const uint32_t* words = matrix.codes_at(panel, 0);
  size_t group = size_t(panel) * matrix.groups();
  Factors factors;
  for (int block = 0; block < blocks; block += Blocks, words += Blocks * kPanel) {
    if ((block & (group_blocks - 1)) == 0) factors.load_group(matrix, group++);
#pragma GCC unroll 1
    for (int lane = 0; lane < kPanel; lane += kWidth * kLanes) {
      multiply_blocks<Bits, Fp4, Blocks>(words, plane_size, factors, lane, x + block * stride, stride, rows, sums);
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (float& sum : sums[row]) sum *= x[row].scale;
  }
}

// The sums begin as zeros.
template <int Bits, bool Fp4>
void multiply_panel(const Matrix& matrix, int panel, const Activations& x, int first_row, int rows, Sums* sums) {
  const RunBlock* inputs = (is_wide(Bits, Fp4) ? x.wide : x.narrow) + first_row;
  if (matrix.group == kBlock) return multiply_panel_by<Bits, Fp4, 1>(matrix, panel, inputs, x.rows, rows, sums);
  if constexpr (!Fp4) multiply_panel_by<Bits, Fp4, 2>(matrix, panel, inputs, x.rows, rows, sums);
}

}  // namespace
}  // namespace edgespec
