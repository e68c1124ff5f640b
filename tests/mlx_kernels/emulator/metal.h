// The part of Metal's library that the kernels use. It includes nothing, so anything else fails to compile.
// g++ builds a kernel with it to run; clang reads the kernel as C++ for OpenCL, to check its address spaces.

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define threadgroup __local
#define thread __private
#else
#define device
#define threadgroup
#define thread
#define constant
using half = _Float16;
#endif

using uint = unsigned int;
using uchar = unsigned char;
using ushort = unsigned short;
using ulong = unsigned long;
using int64_t = long;
using int32_t = int;
using uint32_t = uint;
using float16_t = half;
#define INFINITY __builtin_inff()

struct uint3 {
  uint x, y, z;
};

template <typename To, typename From>
To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, value);
}

#ifdef __OPENCL_CPP_VERSION__
using bfloat16_t = __bf16;
#else
struct bfloat16_t {
  unsigned short bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float value) {  // to the nearest, and to even from halfway
    const uint wide = as_type<uint>(value);
    bits = __builtin_isnan(value) ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return as_type<float>(uint(bits) << 16); }
};
#endif

#define atomic_uint EmuAtomic  // OpenCL has a type of that name
struct atomic_uint {
  uint hidden;
};
enum memory_order { memory_order_relaxed };
enum class mem_flags { mem_none, mem_threadgroup };
enum class EmuSimd { max_float, min_uint, prefix_sum, shuffle_xor, multiply };

// In runtime.cpp.
void emu_barrier(bool orders_memory, int line);
uint emu_simd(EmuSimd operation, uint bits, int line, uint mask = 0);
void emu_multiply(float* after, const float* left, const float* right, const float* before, int line);
uint emu_atomic_add(threadgroup uint* word, uint amount);
void* emu_threadgroup(int line, ulong item_bytes, ulong count);

inline void threadgroup_barrier(mem_flags flags, int line = __builtin_LINE()) {
  emu_barrier(flags == mem_flags::mem_threadgroup, line);
}
inline float simd_max(float value, int line = __builtin_LINE()) {
  return as_type<float>(emu_simd(EmuSimd::max_float, as_type<uint>(value), line));
}
inline uint simd_min(uint value, int line = __builtin_LINE()) { return emu_simd(EmuSimd::min_uint, value, line); }
inline float simd_prefix_exclusive_sum(float value, int line = __builtin_LINE()) {
  return as_type<float>(emu_simd(EmuSimd::prefix_sum, as_type<uint>(value), line));
}
inline float simd_shuffle_xor(float value, ushort mask, int line = __builtin_LINE()) {
  return as_type<float>(emu_simd(EmuSimd::shuffle_xor, as_type<uint>(value), line, mask));
}

// Loads and stores count as ordinary accesses, so a result may not depend on their order.
inline uint atomic_load_explicit(threadgroup atomic_uint* word, memory_order) { return word->hidden; }
inline void atomic_store_explicit(threadgroup atomic_uint* word, uint value, memory_order) { word->hidden = value; }
inline uint atomic_fetch_add_explicit(threadgroup atomic_uint* word, uint amount, memory_order) {
  return emu_atomic_add(&word->hidden, amount);
}

namespace metal {
inline bool isnan(float value) { return __builtin_isnan(value); }
inline bool isinf(float value) { return __builtin_isinf(value); }
inline float max(float one, float other) { return __builtin_fmaxf(one, other); }
inline uint min(uint one, uint other) { return one < other ? one : other; }
inline int min(int one, int other) { return one < other ? one : other; }
inline int max(int one, int other) { return one > other ? one : other; }
inline float fma(float one, float other, float added) { return __builtin_fmaf(one, other, added); }

template <typename T, int rows, int columns>
struct simdgroup_matrix;
template <>
struct simdgroup_matrix<float, 8, 8> {
  float hidden[2];
  float* thread_elements() { return hidden; }
};
using EmuMatrix = simdgroup_matrix<float, 8, 8>;
inline void simdgroup_multiply_accumulate(
    thread EmuMatrix& after, EmuMatrix left, EmuMatrix right, EmuMatrix before, int line = __builtin_LINE()) {
  emu_multiply(after.hidden, left.hidden, right.hidden, before.hidden, line);
}

namespace precise {
inline float exp(float value) { return __builtin_expf(value); }
inline float log(float value) { return __builtin_logf(value); }
}  // namespace precise
}  // namespace metal
