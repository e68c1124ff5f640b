// What turns a matrix's codes into weights. For *.simd.cpp files only.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace edgespec {
namespace {

// MXFP4's sixteen values are halves from -6 to 6. As whole numbers from 0 to 24 they are affine codes of 5 bits.
constexpr int kFp4Zero = 12, kFp4Bits = 5;

EDGESPEC_INLINE Words fp4_as_affine(Words codes) {
  [[maybe_unused]] constexpr Vector<uint8_t, 16> kTable = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(EDGESPEC_ISA_avx512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(kTable)), __m512i(codes)));
#elif defined(EDGESPEC_ISA_avx2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(kTable)), __m256i(codes)));
#elif defined(EDGESPEC_ISA_neon)
  return Words(vqtbl1q_u8(kTable, uint8x16_t(codes)));
#else
  const auto bytes = Vector<int8_t, 16>(codes), low = bytes & 7;
  const auto size = low == 7 ? low + 5 : low > 4 ? low + low - 4 : low;
  return Words(bytes > 7 ? kFp4Zero - size : kFp4Zero + size);
#endif
}

// The scales and biases of one group of a panel.
struct Factors {
  alignas(kCacheLine) float scales[kPanel], biases[kPanel];

  // `index` counts groups from the start of the matrix, panel by panel.
  EDGESPEC_INLINE void load_group(const Matrix& matrix, size_t index) {
    if (matrix.exponents) return load_exponents(matrix.exponents + index * kPanel);
    if (matrix.weights.format == Format::bf16) return load_numbers<Format::bf16>(matrix.weights.data, index);
    if (matrix.weights.format == Format::f16) return load_numbers<Format::f16>(matrix.weights.data, index);
    load_numbers<Format::f32>(matrix.weights.data, index);
  }

 private:
  static constexpr int kAhead = 8 * kPanel * 2;  // numbers between a prefetch and its use

  template <Format F>
  EDGESPEC_INLINE void load_numbers(const void* all, size_t index) {
    const Numbers from = Numbers{all, F} + index * 2 * kPanel;
    __builtin_prefetch((from + kAhead).data);
    __builtin_prefetch((from + kAhead + kPanel).data);
    EDGESPEC_UNROLL
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      write(scales + lane, load(from + lane));
      write(biases + lane, load(from + kPanel + lane));
    }
  }

  EDGESPEC_INLINE void load_exponents(const uint8_t* from) {
    __builtin_prefetch(from + kAhead);
    for (int lane = 0; lane < kPanel; ++lane) {
      scales[lane] = std::bit_cast<float>(uint32_t(from[lane]) << 23) * 0.5f;
      biases[lane] = scales[lane] * -kFp4Zero;
    }
  }
};

}  // namespace
}  // namespace edgespec
