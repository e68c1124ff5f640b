#include "encoder.h"

#include "simd.h"

namespace edgespec {

// The normal distribution's tail is within 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
template <>
void exact_gelu<kIsa>(const float* x, float* out, int count) {
  constexpr float kSeries[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  constexpr float kPeak = 0.3989422804f;  // of the density: 1 / √(2π)
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(x + i, count - i);
    const Floats size = larger(values, -values);
    const Floats t = 1 / fma(size, splat(0.2316419f), splat(1));
    Floats series = splat(1.330274429f);
    EDGESPEC_UNROLL
    for (float term : kSeries) series = fma(series, t, splat(term));
    const Floats tail = series * t * kPeak * exp(values * values * -0.5f);
    store(out + i, values * (values < 0 ? tail : 1 - tail), count - i);
  }
}

}  // namespace edgespec
