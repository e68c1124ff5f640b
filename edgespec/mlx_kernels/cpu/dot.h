// Integer dot products of one block. For *.simd.cpp files only.
//
// Each lane of `codes` holds four unsigned bytes of one output, and `inputs` points at four signed bytes that all
// lanes share. Steps are added in order. The total is that of (code - kOffset) * input, and is exact.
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
  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs, int) {
    sum = _mm512_dpbusd_epi32(sum, __m512i(codes), _mm512_set1_epi32(read<int32_t>(inputs)));
  }
  EDGESPEC_INLINE Ints total() const { return Ints(sum); }
};

#elif defined(EDGESPEC_ISA_avx2)

// Sums are 16 bits wide for as many steps as cannot overflow. Bytes would in one, and are left to fine.h.
template <int Bits>
struct Dot {
  static_assert(Bits <= 6);
  static constexpr int kOffset = 0, kRun = Bits <= 4 ? 8 : Bits == 5 ? 4 : 2;
  __m256i run, sum{};

  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs, int step) {
    const __m256i products = _mm256_maddubs_epi16(__m256i(codes), _mm256_set1_epi32(read<int32_t>(inputs)));
    run = step % kRun ? _mm256_add_epi16(run, products) : products;
    asm("" : "+x"(run));  // or the compiler puts off the additions and runs out of registers
    if ((step + 1) % kRun == 0) sum = _mm256_add_epi32(sum, _mm256_madd_epi16(run, _mm256_set1_epi16(1)));
  }
  EDGESPEC_INLINE Ints total() const { return Ints(sum); }
};

#elif defined(EDGESPEC_ISA_neon)

// The instruction wants both sides signed.
template <int Bits>
struct Dot {
  static constexpr int kOffset = Bits == 8 ? 128 : 0;
  Ints sum{};

  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs, int) {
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

  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs, int) {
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
