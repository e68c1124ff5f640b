// Vectors of the widest kind that the instruction set has. For *.simd.cpp files only.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats.h"
#include "isa.h"

#if defined(EDGESPEC_ISA_avx512) || defined(EDGESPEC_ISA_avx2)
#include <immintrin.h>
#elif defined(EDGESPEC_ISA_neon)
#include <arm_neon.h>
#endif

#define EDGESPEC_INLINE [[gnu::always_inline]] inline
#define EDGESPEC_UNROLL _Pragma("GCC unroll 16")

namespace edgespec {
namespace {

constexpr int kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;
constexpr bool kManyRegisters = kIsa != Isa::portable && kIsa != Isa::avx2;  // 32, and not 16
constexpr int kCacheLine = 64;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t>;

struct Pair {
  Floats first, second;
};

template <class V>
EDGESPEC_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
EDGESPEC_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

EDGESPEC_INLINE Floats splat(float value) { return value - Floats{}; }
EDGESPEC_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// With few registers, the compiler would read a value from memory again for each use.
EDGESPEC_INLINE Floats in_register(Floats values) {
#if defined(EDGESPEC_ISA_avx2)
  asm("" : "+x"(values));
#endif
  return values;
}

// The low byte of each lane. GCC would do this lane by lane if asked in one step.
EDGESPEC_INLINE Vector<uint8_t> low_bytes(Ints values) {
  return __builtin_convertvector(__builtin_convertvector(values, Halves), Vector<uint8_t>);
}

// What differs between the sets. `zip` interleaves the first halves of a and b and then their second halves, within
// each four lanes. `zip_fours` does so with whole fours.
#if defined(EDGESPEC_ISA_avx512)

EDGESPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
EDGESPEC_INLINE Words widen(Halves h) { return Words(_mm512_cvtepu16_epi32(__m256i(h))); }
EDGESPEC_INLINE Floats from_f16(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
EDGESPEC_INLINE Halves to_f16(Floats v) { return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
EDGESPEC_INLINE Pair zip(Floats a, Floats b) { return {_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b)}; }
EDGESPEC_INLINE Pair zip_fours(Floats a, Floats b) {
  const Ints first = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
  return {_mm512_permutex2var_ps(a, __m512i(first), b), _mm512_permutex2var_ps(a, __m512i(first + 8), b)};
}

#elif defined(EDGESPEC_ISA_avx2)

EDGESPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
EDGESPEC_INLINE Words widen(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
EDGESPEC_INLINE Floats from_f16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
EDGESPEC_INLINE Halves to_f16(Floats v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
EDGESPEC_INLINE Pair zip(Floats a, Floats b) { return {_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)}; }
EDGESPEC_INLINE Pair zip_fours(Floats a, Floats b) {
  return {_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31)};
}

#elif defined(EDGESPEC_ISA_neon)

EDGESPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
EDGESPEC_INLINE Words widen(Halves h) { return vmovl_u16(h); }
EDGESPEC_INLINE Floats from_f16(Halves h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
EDGESPEC_INLINE Halves to_f16(Floats v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
EDGESPEC_INLINE Pair zip(Floats a, Floats b) { return {vzip1q_f32(a, b), vzip2q_f32(a, b)}; }
EDGESPEC_INLINE Pair zip_fours(Floats a, Floats b) { return {a, b}; }

#else

EDGESPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
EDGESPEC_INLINE Words widen(Halves h) { return __builtin_convertvector(h, Words); }
EDGESPEC_INLINE Floats from_f16(Halves h) {
  const Words shifted = (widen(h) & 0x7fff) << 13;
  const Words finite = Words(Floats(shifted) * 0x1p112f);  // the difference between the exponents' biases
  return Floats((shifted >= 0x7c00 << 13 ? shifted | 0x7f800000 : finite) | (widen(h) & 0x8000) << 16);
}
EDGESPEC_INLINE Halves to_f16(Floats v) {
  const Words bits = Words(v) & 0x7fffffff;
  const Floats size = Floats(bits);
  const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(half | (Words(v) >> 16 & 0x8000), Halves);
}
EDGESPEC_INLINE Pair zip(Floats a, Floats b) {
  return {Floats{a[0], b[0], a[1], b[1]}, Floats{a[2], b[2], a[3], b[3]}};
}
EDGESPEC_INLINE Pair zip_fours(Floats a, Floats b) { return {a, b}; }

#endif

EDGESPEC_INLINE Floats load(Numbers from) {
  if (from.format == Format::f32) return read<Floats>(from.data);
  const Halves halves = read<Halves>(from.data);
  return from.format == Format::f16 ? from_f16(halves) : Floats(widen(halves) << 16);
}

EDGESPEC_INLINE void store(Numbers to, Floats values) {
  if (to.format == Format::f32) return write(to.data, values);
  if (to.format == Format::f16) return write(to.data, to_f16(values));
  const Words bits = Words(values);
  const Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  write(to.data, __builtin_convertvector(rounded >> 16, Halves));
}

// These touch no more than `count` numbers. Lanes beyond them read as zero.
EDGESPEC_INLINE Floats load(Numbers from, int count) {
  if (count >= kLanes) [[likely]]
    return load(from);
  Floats padded{};
  std::memcpy(&padded, from.data, count * size_of(from.format));
  return load({&padded, from.format});
}

EDGESPEC_INLINE void store(Numbers to, Floats values, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, values);
  Floats padded;
  store({&padded, to.format}, values);
  std::memcpy(to.data, &padded, count * size_of(to.format));
}

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto plus = [](auto a, auto b) { return a + b; };

// Combines all lanes into one number, always in the same order.
template <class V, class Combine>
EDGESPEC_INLINE auto reduce(V values, Combine combine) {
  constexpr int lanes = sizeof values / sizeof values[0];
  if constexpr (lanes == 4) {
    return combine(combine(values[0], values[2]), combine(values[1], values[3]));
  } else {
    Vector<decltype(+values[0]), lanes / 2> halves[2];
    std::memcpy(halves, &values, sizeof values);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

// Lane i of vector j changes places with lane j of vector i: first within squares of four, and then the squares do.
EDGESPEC_INLINE void transpose(Floats (&vectors)[kLanes]) {
  constexpr int kFours = kLanes / 4;
  EDGESPEC_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Pair even = zip(vectors[i], vectors[i + 2]), odd = zip(vectors[i + 1], vectors[i + 3]);
    const Pair low = zip(even.first, odd.first), high = zip(even.second, odd.second);
    vectors[i] = low.first, vectors[i + 1] = low.second, vectors[i + 2] = high.first, vectors[i + 3] = high.second;
  }
  EDGESPEC_UNROLL
  for (int moved = 1; moved < kFours; moved *= 2) {
    Pair pairs[kLanes / 2];
    EDGESPEC_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) pairs[i] = zip_fours(vectors[i], vectors[i + kLanes / 2]);
    EDGESPEC_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      vectors[i / 4 * 8 + i % 4] = pairs[i].first, vectors[i / 4 * 8 + 4 + i % 4] = pairs[i].second;
    }
  }
}

// Adding this to a float below 2^22 rounds it to the nearest integer, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;

EDGESPEC_INLINE Floats nearest(Floats values) { return values + kRounder - kRounder; }

EDGESPEC_INLINE Ints rounded(Floats values) { return Ints(Words(values + kRounder) - Words(splat(kRounder))); }

// Of whole vectors of values. They are compared as integers, so that a NaN wins and reaches the result.
EDGESPEC_INLINE float largest_size(const float* values, int count) {
  Ints sizes{};
  for (int i = 0; i < count; i += kLanes) sizes = larger(sizes, read<Ints>(values + i) & 0x7fffffff);
  const int32_t largest = reduce(sizes, larger);
  return read<float>(&largest);
}

// Within 2 units in the last place. Zero below -87, and constant above 88.
EDGESPEC_INLINE Floats exp(Floats x) {
  x = smaller(splat(88), x);
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), twos = shifted - kRounder;
  const Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));  // ln 2, in two parts
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = splat(1 / 5040.f);
  EDGESPEC_UNROLL
  for (float term : kTaylor) series = fma(series, rest, splat(term));
  return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

}  // namespace
}  // namespace edgespec
