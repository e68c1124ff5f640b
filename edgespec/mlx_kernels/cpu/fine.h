// 8-bit weights times 16-bit inputs, for AVX2. For *.simd.cpp files only.
//
// AVX2's products of bytes saturate at 8 bits, so a byte costs two multiplications either way. Taking it as 16 bits
// needs half the sums of taking it as two nibbles, and leaves room for inputs that lose almost nothing.
#pragma once

#include <algorithm>

#include "factors.h"
#include "matrix.h"
#include "simd.h"

#if defined(EDGESPEC_ISA_avx2)

namespace edgespec {
namespace {

constexpr int kTallest = 6;    // rows in a tile, as the registers allow
constexpr int kFineAhead = 4;  // blocks between a prefetch and its use

void quantize_finely(const Activations& x, int row) {
  const __m256i even_first = _mm256_setr_epi8(0, 1, 8, 9, 4, 5, 12, 13, 0, 0, 0, 0, 0, 0, 0, 0,  //
                                              0, 1, 8, 9, 4, 5, 12, 13, 0, 0, 0, 0, 0, 0, 0, 0);
  for (int first = 0; first < x.width; first += kFine) {
    const float* values = x.row(row) + first;
    const int count = std::min(kFine, x.width - first);
    FineBlock& block = x.fine[size_t(first / kFine) * x.rows + row];
    block.scale = largest_size(values, count) * (1.f / 32767);
    const float inverse = block.scale > 1e-30f ? 1 / block.scale : 0;
    Ints sums[2] = {};
    for (int i = 0; i < count; i += kLanes) {
      const Ints codes = rounded(load(values + i) * inverse);
      const __m256i shorts = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(codes), even_first), 0b10'00);
      write(block.codes + i, _mm256_castsi256_si128(shorts));
      sums[i / kBlock] += codes;
    }
    for (int half = 0; half < 2; ++half) block.sums[half] = block.scale * reduce(sums[half], plus);
    block.sum = block.sums[0] + block.sums[1];
  }
}

// Written out, since the compiler would put off the additions and run out of registers.
EDGESPEC_INLINE void add_products(Ints& sum, Words codes, Words inputs) {
  Ints products;
  asm volatile("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(codes), "x"(inputs));
}

// `Blocks` blocks of a panel's weights, which share their scales. One block is this `half` of a FineBlock.
template <int Blocks>
struct FineWeights {
  const uint32_t* words;
  size_t plane_size;
  const Factors& factors;
  int half;

  // Adds the products to [rows][kPanel] sums, in tiles of even height.
  EDGESPEC_INLINE void apply(const FineBlock* x, int rows, float* sums) const {
    while (rows) {
      const int count = rows <= kTallest ? rows : std::min(kTallest, (rows + 1) / 2);
      if (count == 1) tile<1, 4>(x, sums);
      if (count == 2) tile<2, 4>(x, sums);
      if (count == 3) tile<3, 2>(x, sums);
      if (count == 4) tile<4, 2>(x, sums);
      if (count == 5) tile<5, 2>(x, sums);
      if (count == 6) tile<6, 2>(x, sums);
      rows -= count, x += count, sums += count * kPanel;
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void tile(const FineBlock* x, float* sums) const {
#pragma GCC unroll 1
    for (int lane = 0; lane < kPanel; lane += Width * kLanes) {
      Ints dots[Rows][Width] = {};
      const uint32_t* plane = words + lane;
      const int16_t* inputs = x->codes + (Blocks == 1 ? half * kBlock : 0);
#pragma GCC unroll 1
      for (const int16_t* end = inputs + kBlock; inputs < end; inputs += 4, plane += plane_size) {
        EDGESPEC_UNROLL
        for (int block = 0; block < Blocks; ++block) add(plane + block * kPanel, inputs + block * kBlock, dots);
      }
      EDGESPEC_UNROLL
      for (int v = 0; v < Width; ++v) {
        const int column = lane + v * kLanes;
        const Floats scale = load(factors.scales + column), bias = load(factors.biases + column);
        EDGESPEC_UNROLL
        for (int row = 0; row < Rows; ++row) {
          float* sum = sums + row * kPanel + column;
          const Floats scaled = fma(to_floats(dots[row][v]), scale * splat(x[row].scale), load(sum));
          store(sum, fma(bias, splat(Blocks == 2 ? x[row].sum : x[row].sums[half]), scaled));
        }
      }
    }
  }

  // One word of each output times four inputs, which are those of the first row. It prefetches as many lines as it
  // reads: asking for a whole block's at once would stall the arithmetic until most of them came.
  template <int Rows, int Width>
  EDGESPEC_INLINE void add(const uint32_t* plane, const int16_t* inputs, Ints (&dots)[Rows][Width]) const {
    EDGESPEC_UNROLL
    for (int v = 0; v < Width; v += 2) __builtin_prefetch(plane + kFineAhead * kPanel + v * kLanes);
    EDGESPEC_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      Words codes[Width];
      EDGESPEC_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Words word = read<Words>(plane + v * kLanes);
        codes[v] = pair ? Words(_mm256_srli_epi16(__m256i(word), 8)) : word & 0x00ff00ff;
      }
      EDGESPEC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Words shared = Words{} + read<uint32_t>(inputs + 2 * pair + row * sizeof(FineBlock) / sizeof *inputs);
        EDGESPEC_UNROLL
        for (int v = 0; v < Width; ++v) add_products(dots[row][v], codes[v], shared);
      }
      asm volatile("" ::: "memory");  // reading the words again frees their registers
    }
  }
};

}  // namespace
}  // namespace edgespec

#endif
