// A weight matrix as MLX arrays.
#pragma once

#include "extension.h"
#include "matrix.h"

namespace edgespec {

struct Weights {
  // Float weights are [outputs, inputs] and have no codes. Quantized ones are what `pack` returns.
  Weights(mx::array weights, std::optional<mx::array> codes, std::optional<mx::array> bias, int outputs, int group);

  // The matrix, given the buffers of `arrays`.
  auto binder() const {
    return [shape = shape, biased = biased](const Buffer* buffers) {
      Matrix matrix = shape;
      matrix.weights = buffers++->numbers();
      if (matrix.bits) matrix.codes = buffers++->as<uint32_t>();
      if (biased) matrix.bias = buffers->numbers();
      return matrix;
    };
  }

  mx::Dtype dtype() const { return arrays[0].dtype(); }

  std::vector<mx::array> arrays;
  Matrix shape;  // without its pointers
  bool biased;
};

}  // namespace edgespec
