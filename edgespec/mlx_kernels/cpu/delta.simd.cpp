#include "delta.h"

#include "simd.h"

namespace edgespec {
namespace {

constexpr int kSliceVectors = kDeltaSlice / kLanes;

// One row, for the columns from `column` on. The next slice is fetched while this one is in the cache.
void update_slice(const DeltaHead& head, int row, int column, const float* before, float* after) {
  const size_t at = size_t(row) * head.stride, slice_size = size_t(head.key_width) * kDeltaSlice;
  const float *query = head.queries + at, *key = head.keys + at, *value = head.values + at + column;
  const auto [decay, strength] = head.gates[row];
  const int columns = head.value_width - column;
  Floats recalled[kSliceVectors] = {}, change[kSliceVectors], out[kSliceVectors] = {};
  for (int i = 0; i < head.key_width; ++i) {
    EDGESPEC_UNROLL
    for (int v = 0; v < kSliceVectors; ++v) {
      recalled[v] = fma(load(before + i * kDeltaSlice + v * kLanes), splat(key[i]), recalled[v]);
    }
  }
  EDGESPEC_UNROLL
  for (int v = 0; v < kSliceVectors; ++v) {
    const int left = columns - v * kLanes;
    change[v] = left > 0 ? (load(value + v * kLanes, left) - decay * recalled[v]) * strength : Floats{};
  }
  for (int i = 0; i < head.key_width; ++i) {
    EDGESPEC_UNROLL
    for (int v = 0; v < kSliceVectors; ++v) {
      const int index = i * kDeltaSlice + v * kLanes;
      if (v * sizeof(Floats) % kCacheLine == 0) __builtin_prefetch(before + slice_size + index);
      const Floats updated = fma(splat(key[i]), change[v], load(before + index) * decay);
      store(after + index, updated);
      out[v] = fma(updated, splat(query[i]), out[v]);
    }
  }
  float* results = head.out + size_t(row) * head.out_stride + column;
  EDGESPEC_UNROLL
  for (int v = 0; v < kSliceVectors; ++v) {
    if (v * kLanes < columns) store(results + v * kLanes, out[v], columns - v * kLanes);
  }
}

}  // namespace

template <>
void delta_rule<kIsa>(const DeltaHead& head) {
  for (int column = 0; column < head.value_width; column += kDeltaSlice) {
    const size_t start = size_t(column) * head.key_width;
    for (int row = 0; row < head.rows; ++row) {
      update_slice(head, row, column, (row ? head.after : head.before) + start, head.after + start);
    }
  }
}

}  // namespace edgespec
