// The floating-point formats that arrays come in. All arithmetic is done in float32.
#pragma once

#include <cstddef>

namespace edgespec {

enum class Format { f32, f16, bf16 };

constexpr size_t size_of(Format format) { return format == Format::f32 ? 4 : 2; }

// A pointer to numbers whose format is known only at run time.
struct Numbers {
  void* data = nullptr;
  Format format = Format::f32;

  Numbers() = default;
  Numbers(const float* floats) : data(const_cast<float*>(floats)) {}
  Numbers(const void* data, Format format) : data(const_cast<void*>(data)), format(format) {}

  Numbers operator+(ptrdiff_t count) const {
    return {static_cast<char*>(data) + count * ptrdiff_t(size_of(format)), format};
  }
  explicit operator bool() const { return data; }
};

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

}  // namespace edgespec
