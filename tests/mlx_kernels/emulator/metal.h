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
using ulong = unsigned long;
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
  explicit operator float() const { return as_type<float>(uint(bits) << 16); }
};
#endif

#define atomic_uint EmuAtomic  // OpenCL has a type of that name
struct atomic_uint {
  uint hidden;
};
enum memory_order { memory_order_relaxed };
enum class mem_flags { mem_none, mem_threadgroup };
enum class EmuSimd { max_float, min_uint, prefix_sum };

// In runtime.cpp.
void emu_barrier(bool orders_memory, int line);
uint emu_simd(EmuSimd operation, uint bits, int line);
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
namespace precise {
inline float exp(float value) { return __builtin_expf(value); }
inline float log(float value) { return __builtin_logf(value); }
}  // namespace precise
}  // namespace metal
