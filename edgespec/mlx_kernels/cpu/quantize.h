// Quantizing weights to MLX's affine format. mlx_kernels/rounding.py says the same in plain MLX.
#pragma once

#include <cstdint>

#include "formats.h"
#include "isa.h"

namespace edgespec {

// Rows of weights and their quantized form, all row-major.
struct Quantizing {
  int inputs, group, bits;
  Numbers weights, scales, biases;
  uint32_t* codes;

  int groups() const { return inputs / group; }
  int words() const { return inputs / 32 * bits; }
};

// Searches for the scales and biases that lose least, where an error in column i counts importance[i] times.
template <Isa>
void quantize_weights(const Quantizing& matrix, size_t row, const float* importance);

}  // namespace edgespec
