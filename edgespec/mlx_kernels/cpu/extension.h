// What joins a kernel to MLX and to Python.
#pragma once

#include <mlx/array.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <vector>

#include "formats.h"

namespace edgespec {

namespace mx = mlx::core;
namespace nb = nanobind;

inline bool is_float(const mx::array& x) {
  return x.dtype() == mx::float32 || x.dtype() == mx::float16 || x.dtype() == mx::bfloat16;
}

inline Format format_of(mx::Dtype dtype) {
  return dtype == mx::float16 ? Format::f16 : dtype == mx::bfloat16 ? Format::bf16 : Format::f32;
}

inline mx::Shape with_last(mx::Shape shape, int size) {
  shape.back() = size;
  return shape;
}

// An array's memory while a kernel runs.
struct Buffer {
  void* data;
  mx::Strides strides;  // in elements
  mx::Dtype dtype;

  Numbers numbers() const { return {data, format_of(dtype)}; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};
using Buffers = std::vector<Buffer>;

struct Result {
  mx::Shape shape;
  mx::Dtype dtype;
};

// Runs later, on MLX's CPU thread and without the GIL. It captures by value, and does not throw.
using Kernel = std::function<void(const Buffers& inputs, const Buffers& outputs)>;

enum class Layout {
  dense,    // the kernel sees row-major inputs, copied if need be
  strided,  // the kernel sees inputs as they are, and follows their strides
};

// Unevaluated row-major arrays, which `kernel` fills when one of them is needed.
std::vector<mx::array> lazy(const char* name, std::vector<mx::array> inputs, const std::vector<Result>& results,
                            Kernel kernel, Layout layout = Layout::dense);

// Raises ValueError in Python.
void require(bool condition, const char* message);

// A source file adds its functions to the module with: const Bindings bindings([](nb::module_& m) { m.def(...); });
struct Bindings {
  explicit Bindings(void (*bind)(nb::module_&));
};

}  // namespace edgespec
