// The sampler. Its two passes over a whole row work in blocks, so that the rest can skip most of the row.
#pragma once

#include <cstdint>

#include "formats.h"
#include "isa.h"

namespace edgespec {

// A row of SampleCall.table.
struct RowSettings {
  float temperature, top_p, log_min_p;
  int32_t top_k, width;
  uint32_t options, key_low, key_high;
};

struct Drawn {
  int token;  // negative if the row failed
  float confidence;
};

Drawn draw_token(Numbers logits, const RowSettings& settings);

constexpr int kSampleBlock = 64;

// Copies `count` logits to `values`, with +inf for NaN and -inf up to a whole block, and finds each block's largest.
template <Isa>
void find_peaks(Numbers logits, int count, float* values, float* peaks);

// Sets weights to exp((value - peak) / temperature), and returns their sum.
template <Isa>
double weigh(const float* values, int blocks, float peak, float temperature, float* weights);

}  // namespace edgespec
