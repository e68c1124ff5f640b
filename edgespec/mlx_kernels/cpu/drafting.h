// A draft model's whole draft in one call. `_draft_with_hints` in drafters/model.py says what it means.
#pragma once

#include <vector>

#include "sampling.h"
#include "stack.h"

namespace edgespec {

// The fields are those of `DraftRules` in mlx_kernels/calls.py.
struct DraftRules {
  std::vector<RowSettings> rows;
  std::vector<int> end_tokens;
  float least_confidence;
  std::vector<float> edges, corrections, floors;
};

struct Draft {
  std::vector<int32_t> tokens;
  std::vector<float> confidence;
};

// `latest` ends with the part's rows, which the cache lacks. Its pages must have room for the longest draft too.
Draft write_draft(const Stack& stack, Part part, std::vector<int32_t> latest, const DraftRules& rules);

}  // namespace edgespec
