// 8-bit weights times 16-bit inputs, for AVX2. For *.simd.cpp files only.
//
// AVX2's products of bytes saturate at 8 bits, so a byte costs two multiplications either way. Taking it as 16 bits
// needs half the sums of taking it as two nibbles, and leaves room for inputs that lose almost nothing.
#pragma once

#include <algorithm>

#include "matrix.h"
#include "simd.h"

#if defined(EDGESPEC_ISA_avx2)

namespace edgespec {
namespace {

constexpr int kUnrolled = 16;  // inputs. With more, two kinds of tile outgrow the cache of decoded instructions.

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

// `Blocks` blocks of a panel's weights, which share their scales. One block is this `half` of a FineBlock.
template <int Blocks>
struct FineWeights {
  const uint32_t* words;
  size_t plane_size;
  Numbers scales;
  int half;

  // Adds the products to [rows][kPanel] sums, in tiles of even height.
  EDGESPEC_INLINE void apply(const FineBlock* x, int rows, float* sums) const {
    while (rows) {
      const int count = rows <= 4 ? rows : std::min(4, (rows + 1) / 2);
      if (count == 1) tile<1, 4>(x, sums);
      if (count == 2) tile<2, 4>(x, sums);
      if (count == 3) tile<3, 2>(x, sums);
      if (count == 4) tile<4, 2>(x, sums);
      rows -= count, x += count, sums += count * kPanel;
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void tile(const FineBlock* x, float* sums) const {
#pragma GCC unroll 1
    for (int lane = 0; lane < kPanel; lane += Width * kLanes) {
      Ints dots[Rows][Width] = {};
#pragma GCC unroll 1
      for (unsigned at = 0; at < Blocks * kBlock; at += kUnrolled) {
        add(words + at / kBlock * kPanel + at % kBlock / 4 * plane_size + lane, x->codes + half * kBlock + at, dots);
      }
      EDGESPEC_UNROLL
      for (int v = 0; v < Width; ++v) {
        const int column = lane + v * kLanes;
        const Floats scale = load(scales + column), bias = load(scales + (kPanel + column));
        EDGESPEC_UNROLL
        for (int row = 0; row < Rows; ++row) {
          float* sum = sums + row * kPanel + column;
          const Floats scaled = fma(to_floats(dots[row][v]), scale * splat(x[row].scale), load(sum));
          store(sum, fma(bias, splat(Blocks == 2 ? x[row].sum : x[row].sums[half]), scaled));
        }
      }
    }
  }

  // kUnrolled inputs, two at a time. `inputs` are those of the first row.
  template <int Rows, int Width>
  EDGESPEC_INLINE void add(const uint32_t* plane, const int16_t* inputs, Ints (&dots)[Rows][Width]) const {
    EDGESPEC_UNROLL
    for (int pair = 0; pair < kUnrolled / 2; plane += pair++ % 2 * plane_size, inputs += 2) {
      __m256i codes[Width];
      EDGESPEC_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Words word = read<Words>(plane + v * kLanes);
        codes[v] = pair % 2 ? _mm256_srli_epi16(__m256i(word), 8) : __m256i(word & 0x00ff00ff);
      }
      EDGESPEC_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const __m256i shared = _mm256_set1_epi32(read<int32_t>(inputs + row * sizeof(FineBlock) / sizeof *inputs));
        EDGESPEC_UNROLL
        for (int v = 0; v < Width; ++v) {
          dots[row][v] += Ints(_mm256_madd_epi16(codes[v], shared));
          asm volatile("" : "+x"(dots[row][v]));  // or the compiler puts off the additions and runs out of registers
        }
      }
    }
  }
};

}  // namespace
}  // namespace edgespec

#endif
