// The fused step: a whole model as one operation, from the embedding to the head.
#pragma once

#include <cstdint>
#include <vector>

#include "stack_layers.h"

namespace edgespec {

constexpr int kFinalTap = -1;

// What the recurrent layers of one sequence hold before and after some rows.
struct States {
  const float* before = nullptr;
  float* after = nullptr;
};

// One sequence's part of a pass.
struct Part {
  const int32_t* tokens;
  int rows, scored;
  int position;                           // of its first row
  std::vector<std::vector<void*>> pages;  // of each pool, up to its last row. Those before a window may be null.
  States states = {};
  float* tape = nullptr;          // [rows][tape width], to be filled for `replay`, or null
  Numbers embeddings = {};        // [rows][hidden] in place of the tokens' own, or null
  const int* places = nullptr;    // [kAxes][rows] for RoPE in place of the positions, or null
  const float* hidden = nullptr;  // [rows][hidden]: the residual stream from an earlier stage, or null
};

struct Pass {
  std::vector<Part> parts;
  std::vector<int> taps;  // i reads the residual stream after i layers
  float* logits;          // [scored rows][head outputs]
  Numbers features;       // [rows][taps][hidden]
  float* hidden;          // [rows][hidden]: the residual stream after the layers, for a later stage, or null
};

// Writes the rows' keys and values into the pages. A token outside the embedding gives NaN.
void run(const Stack& stack, const Pass& pass);

// The state after the first rows of a pass, from its tape. No weight matrix is read.
void replay(const Stack& stack, const float* tape, int rows, States states);

}  // namespace edgespec
