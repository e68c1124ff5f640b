// Quantizing a group of a key or a value, as `RowFormat` lays it out. For *.simd.cpp files only.
#pragma once

#include <bit>

#include "attention.h"
#include "simd.h"

namespace edgespec {
namespace {

constexpr int kGroupVectors = kCodeGroup / kLanes;
constexpr uint32_t kBfloat16 = 0xffff0000;  // the bits of a float that it keeps

EDGESPEC_INLINE Ints read_codes(const char* from) {
#if defined(EDGESPEC_ISA_avx512)
  return Ints(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(EDGESPEC_ISA_avx2)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return Ints((read<uint32_t>(from) + Words{}) >> Words{0, 8, 16, 24} & 0xff);
#endif
}

// The nearest bfloat16 that is no larger.
EDGESPEC_INLINE float rounded_down(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((value < 0 ? bits + ~kBfloat16 : bits) & kBfloat16);
}

// The scale and the bias are rounded outwards first, so that their few bits cost no precision.
template <int Bits>
EDGESPEC_INLINE void encode_group(Numbers from, char* group) {
  constexpr float kSteps = (1 << Bits) - 1;
  Floats values[kGroupVectors], lowest = load(from), highest = lowest, poison{};
  for (int v = 0; v < kGroupVectors; ++v) {
    values[v] = load(from + v * kLanes);
    lowest = smaller(lowest, values[v]), highest = larger(highest, values[v]);
    poison += values[v] * 0;  // NaN unless all are finite
  }
  const float bias = rounded_down(reduce(lowest, smaller));
  const float scale = -rounded_down((bias - reduce(highest, larger)) / kSteps) + reduce(poison, plus);
  const float inverse = scale > 1e-30f ? 1 / scale : 0;
  auto codes = [&](int v) { return rounded((values[v] - bias) * inverse); };
  for (int v = 0; v < kGroupVectors * Bits / 8; ++v) {
    write(group + v * kLanes, low_bytes(Bits == 8 ? codes(v) : codes(v) | codes(v + kGroupVectors / 2) << 4));
  }
  write(group + kCodeGroup * Bits / 8, std::bit_cast<uint32_t>(bias) | std::bit_cast<uint32_t>(scale) >> 16);
}

// One vector of a row of groups.
template <int Bits>
EDGESPEC_INLINE Floats decode_vector(const char* row, unsigned index) {
  constexpr unsigned kStored = kGroupVectors * Bits / 8;  // vectors of bytes in a group
  const char* group = row + index / kGroupVectors * RowFormat::group_bytes(Bits);
  const Words factors = read<uint32_t>(group + kStored * kLanes) + Words{};
  const Ints bytes = read_codes(group + index % kStored * kLanes);
  const Ints codes = Bits == 8 ? bytes : index % kGroupVectors < kStored ? bytes & 0xf : bytes >> 4;
  return fma(to_floats(codes), Floats(factors << 16), Floats(factors & kBfloat16));
}

}  // namespace
}  // namespace edgespec
