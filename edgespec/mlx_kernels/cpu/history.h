// Reading keys and values as float32, a block of positions at a time. For attention.simd.cpp only.
#pragma once

#include <algorithm>

#include "attention.h"
#include "cache_codes.h"
#include "simd.h"

namespace edgespec {
namespace {

constexpr int kSlice = 4;                    // vectors of a row that are handled together
constexpr int kStretch = 128, kStreams = 4;  // positions that are prefetched together, and in how many streams

// Rows of vectors, one for each query or for each term of a sum.
struct Grid {
  Floats* data;
  size_t stride;

  Floats* operator[](size_t row) const { return data + row * stride; }
  float* floats(size_t row) const { return reinterpret_cast<float*>((*this)[row]); }
  Grid from(int row, int vector = 0) const { return {(*this)[row] + vector, stride}; }
};

EDGESPEC_INLINE void prefetch(const History& history, int position) {
  const char* row = history.at(position);
  const size_t bytes = history.row.bytes();
  for (size_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(row + i);
}

// The positions before `end`, whose format is known to the compiler. `Whole` rows fill their last slice.
template <Format F, int Bits, bool Whole>
struct Reader {
  History history;
  int end;

  // It also asks for a row of the next stretch, which is fetched as several streams.
  EDGESPEC_INLINE const char* row(unsigned position) {
    history.row.format = F, history.row.bits = Bits;
    const unsigned within = position % kStretch;
    const int upcoming = position - within + kStretch + within % kStreams * (kStretch / kStreams) + within / kStreams;
    if (upcoming < end) prefetch(history, upcoming);
    return history.at(std::min<int>(position, end - 1));
  }

  EDGESPEC_INLINE Floats vector(const char* row, int index) const {
    const int left = Whole ? kLanes : history.row.width - index * kLanes;
    if (left <= 0) return Floats{};
    if constexpr (Bits) return decode_vector<Bits>(row, index);
    return load(Numbers{row, F} + index * kLanes, left);
  }

  // As [position][vector], padded to whole slices with zeros.
  void read_rows(int first, int count, Grid to) const {
    Reader self = *this;  // a copy stays in registers
    const int vectors = ceil_div(history.row.width, kLanes);
    for (int i = 0; i < count; ++i) {
      const char* from = self.row(first + i);
      for (int slice = 0; slice < vectors; slice += kSlice) {
        EDGESPEC_UNROLL
        for (int v = 0; v < kSlice; ++v) to[i][slice + v] = self.vector(from, slice + v);
      }
    }
  }

  // As [dimension][vector], so that a lane is a position.
  void read_columns(int first, int count, Grid to) const {
    Reader self = *this;
    const int vectors = ceil_div(history.row.width, kLanes);
    for (int column = 0; column * kLanes < count; ++column) {
      const char* rows[kLanes];
      EDGESPEC_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = self.row(first + column * kLanes + i);
      for (int v = 0; v < vectors; ++v) {
        Floats square[kLanes];
        EDGESPEC_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = self.vector(rows[i], v);
        transpose(square);
        EDGESPEC_UNROLL
        for (int i = 0; i < kLanes; ++i) to[v * kLanes + i][column] = square[i];
      }
    }
  }
};

// with_reader(history, end, [&](const auto& reader) { ... });
template <class Body>
void with_reader(const History& history, int end, Body&& body) {
  auto as = [&]<Format F, int Bits = 0> {
    if (history.row.width % (kSlice * kLanes)) return body(Reader<F, Bits, false>{history, end});
    body(Reader<F, Bits, true>{history, end});
  };
  if (history.row.bits == 8) return as.template operator()<Format::f32, 8>();
  if (history.row.bits == 4) return as.template operator()<Format::f32, 4>();
  if (history.row.format == Format::f16) return as.template operator()<Format::f16>();
  if (history.row.format == Format::bf16) return as.template operator()<Format::bf16>();
  as.template operator()<Format::f32>();
}

}  // namespace
}  // namespace edgespec
