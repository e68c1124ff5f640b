// Integer dot products of one block. For *.simd.cpp files only.
//
// Each lane of `codes` holds four unsigned bytes of one output, and `inputs` points at four signed bytes that all
// lanes share. The total is that of (code - kOffset) * input, and is exact.
#pragma once

#include "simd.h"

namespace edgespec {
namespace {

#if defined(EDGESPEC_ISA_avx512)

template <int Bits>
struct Dot {
  static constexpr int kOffset = 0;
  __m512i sum;

  // The compiler would copy a zero from another register, which takes a turn from the arithmetic.
  EDGESPEC_INLINE Dot() { asm volatile("vpxord %x0, %x0, %x0" : "=v"(sum)); }
  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs) {
    sum = _mm512_dpbusd_epi32(sum, __m512i(codes), _mm512_set1_epi32(read<int32_t>(inputs)));
  }
  EDGESPEC_INLINE Ints total() const { return Ints(sum); }
};

#elif defined(EDGESPEC_ISA_avx2)

// Nibbles do not saturate the 16-bit sums, over a whole block. Bytes would, and are left to fine.h.
template <int Bits>
struct Dot {
  static_assert(Bits == 4);
  static constexpr int kOffset = 0;
  __m256i sum{};

  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs) {
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(__m256i(codes), _mm256_set1_epi32(read<int32_t>(inputs))));
    asm("" : "+x"(sum));  // or the compiler puts off the additions and runs out of registers
  }
  EDGESPEC_INLINE Ints total() const { return Ints(_mm256_madd_epi16(sum, _mm256_set1_epi16(1))); }
};

#elif defined(EDGESPEC_ISA_neon)

// The instruction wants both sides signed.
template <int Bits>
struct Dot {
  static constexpr int kOffset = Bits == 8 ? 128 : 0;
  Ints sum{};

  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs) {
    sum = vdotq_s32(sum, int8x16_t(codes ^ kOffset * 0x01010101u), int8x16_t(vdupq_n_s32(read<int32_t>(inputs))));
  }
  EDGESPEC_INLINE Ints total() const { return sum; }
};

#else

// A product fits in 16 bits, which every processor multiplies in vectors.
template <int Bits>
struct Dot {
  static constexpr int kOffset = 0;
  using Shorts = Vector<int16_t, 2 * kLanes>;
  Ints sum{};

  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs) {
    const Words shared = Words{} + read<uint32_t>(inputs);
    const Words even = Words(Shorts(codes & 0x00ff00ff) * (Shorts(shared << 8 & 0xff00ff00) >> 8));
    const Words odd = Words(Shorts(codes >> 8 & 0x00ff00ff) * (Shorts(shared) >> 8));
    sum += (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) + (Ints(odd) >> 16);
  }
  EDGESPEC_INLINE Ints total() const { return sum; }
};

#endif

}  // namespace
}  // namespace edgespec
