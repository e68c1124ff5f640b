// What a text encoder needs beside the dense kernels.
#pragma once

#include "isa.h"

namespace edgespec {

// GELU as it is defined, by the error function.
template <Isa>
void exact_gelu(const float* x, float* out, int count);

}  // namespace edgespec
