// The gated delta rule. A head remembers a matrix S, which maps keys to values. For each row:
//   S = decay * S;   S += key * (strength * (value - key · S));   out = query · S
#pragma once

#include "isa.h"

namespace edgespec {

constexpr int kDeltaSlice = 32;  // columns of S that lie together, and stay in the first-level cache for all the rows

struct DeltaGates {
  float decay, strength;
};

struct DeltaHead {
  int rows, key_width, value_width;
  const float *queries, *keys, *values;
  int stride;               // between rows of those three
  const DeltaGates* gates;  // [rows]
  const float* before;      // S, as [slices][key_width][kDeltaSlice]
  float* after;
  float* out;
  int out_stride;
};

template <Isa>
void delta_rule(const DeltaHead& head);

}  // namespace edgespec
