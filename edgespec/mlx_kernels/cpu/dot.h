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

#elif defined(EDGESPEC_ISA_neon)

// The instruction wants both sides signed.
template <int Bits>
struct Dot {
  static constexpr int kOffset = Bits == 8 ? 128 : 0;
  Ints sum{};

  EDGESPEC_INLINE static int8x16_t as_signed(Words codes) { return int8x16_t(codes ^ kOffset * 0x01010101u); }

  // One load serves four steps, since the instruction picks a word of it.
  EDGESPEC_INLINE void add(Words codes, const int8_t* inputs, int step) {
    const int8x16_t four_steps = vld1q_s8(inputs - step % 4 * 4);
    if (step % 4 == 0) sum = vdotq_laneq_s32(sum, as_signed(codes), four_steps, 0);
    if (step % 4 == 1) sum = vdotq_laneq_s32(sum, as_signed(codes), four_steps, 1);
    if (step % 4 == 2) sum = vdotq_laneq_s32(sum, as_signed(codes), four_steps, 2);
    if (step % 4 == 3) sum = vdotq_laneq_s32(sum, as_signed(codes), four_steps, 3);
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
