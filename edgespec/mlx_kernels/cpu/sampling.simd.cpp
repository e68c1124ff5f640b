#include "sampling.h"

#include "simd.h"

namespace edgespec {

template <>
void find_peaks<kIsa>(Numbers logits, int count, float* values, float* peaks) {
  const Floats infinity = splat(__builtin_inff());
  for (int start = 0; start < count; start += kSampleBlock) {
    Floats peak = -infinity;
    for (int i = start; i < start + kSampleBlock; i += kLanes) {
      Floats piece = i < count ? load(logits + i, count - i) : -infinity;
      for (int lane = count - i; lane > 0 && lane < kLanes; lane++) piece[lane] = -infinity[0];
      piece = piece == piece ? piece : infinity;
      write(values + i, piece);
      peak = larger(peak, piece);
    }
    peaks[start / kSampleBlock] = reduce(peak, larger);
  }
}

template <>
double weigh<kIsa>(const float* values, int blocks, float peak, float temperature, float* weights) {
  double total = 0;
  for (int start = 0; start < blocks * kSampleBlock; start += kSampleBlock) {
    Floats sum{};
    for (int i = start; i < start + kSampleBlock; i += kLanes) {
      const Floats scaled = (read<Floats>(values + i) - peak) / temperature;
      const Floats piece = exp(larger(scaled, splat(-88)));  // lower ones pass through slow subnormal numbers
      write(weights + i, piece);
      sum += piece;
    }
    total += reduce(sum, plus);
  }
  return total;
}

}  // namespace edgespec
