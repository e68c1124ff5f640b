// The softmax of attention. For *.simd.cpp files only.
#pragma once

#include <limits>
#include <numbers>

#include "simd.h"

namespace edgespec {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// 2 to the power of x, which is at most zero, within 3e-7. Zero below -125. It is cheaper than `exp`.
EDGESPEC_INLINE Floats power_of_two(Floats x) {
  constexpr float kFitted[] = {0.00132647271f, 0.00967151265f, 0.0555073374f,
                               0.240222421f,   0.693146978f,   1};  // from -0.5 to 0.5
  const Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
  Floats series = splat(kFitted[0]);
  EDGESPEC_UNROLL
  for (int i = 1; i < 6; ++i) series = fma(series, rest, splat(kFitted[i]));
  return x < -125 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// Turns scores into weights, and returns their sum. It runs on into the padding after them, leaving zeros.
float exponentiate(float* scores, int count, float scale) {
  store(scores + count, splat(kHidden));
  Floats highest = splat(kHidden), total{};
  for (int i = 0; i < count; i += kLanes) highest = larger(highest, load(scores + i));
  const float peak = reduce(highest, larger), to_twos = scale * std::numbers::log2e_v<float>;
#pragma GCC unroll 2
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = power_of_two((load(scores + i) - peak) * to_twos);
    store(scores + i, weights);
    total += weights;
  }
  return reduce(total, plus);
}

}  // namespace
}  // namespace edgespec
