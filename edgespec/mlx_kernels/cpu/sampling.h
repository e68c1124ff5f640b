// The sampler. Its two passes over a whole row work in blocks, so that the rest can skip most of the row.
#pragma once

#include <cstdint>

#include "formats.h"
#include "isa.h"

namespace edgespec {

constexpr int kSampleBlock = 64;

// Copies `count` logits to `values`, with +inf for NaN and -inf up to a whole block, and finds each block's largest.
template <Isa>
void find_peaks(Numbers logits, int count, float* values, float* peaks);

// Sets weights to exp((value - peak) / temperature), and returns their sum.
template <Isa>
double weigh(const float* values, int blocks, float peak, float temperature, float* weights);

}  // namespace edgespec
