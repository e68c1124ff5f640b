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
    return [shape = shape, biased = biased, mxfp4 = mxfp4()](const Buffer* buffers) {
      Matrix matrix = shape;
      if (mxfp4) matrix.exponents = buffers->as<uint8_t>();
      matrix.weights = buffers++->numbers();
      if (matrix.bits) matrix.codes = buffers++->as<uint32_t>();
      if (biased) matrix.bias = buffers->numbers();
      return matrix;
    };
  }

  bool mxfp4() const { return arrays[0].dtype() == mx::uint8; }
  // Of its rows as embeddings.
  mx::Dtype dtype() const { return mxfp4() ? mx::bfloat16 : arrays[0].dtype(); }

  std::vector<mx::array> arrays;
  Matrix shape;  // without its pointers
  bool biased;
};

// Raises unless the kernels cover rows of this length in this affine format.
void require_scheme(int inputs, int bits, int group);

}  // namespace edgespec
