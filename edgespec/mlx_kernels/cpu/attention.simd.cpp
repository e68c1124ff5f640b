#include "attention.h"

#include <algorithm>
#include <vector>

#include "cache_codes.h"
#include "rows.h"
#include "scratch.h"
#include "simd.h"
#include "softmax.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kQueries = 32;  // that share one reading of the keys and values
constexpr int kKeys = 16;     // converted to float32 at a time
constexpr int kSlice = 4;     // vectors of a result that stay in registers; a head is padded to a multiple of them
constexpr int kStretch = 128, kStreams = 4;  // positions that are prefetched together, and in how many streams

constexpr int parts_of(int width) { return round_up(ceil_div(width, kLanes), kSlice); }

// kKeys positions of kLanes dimensions each. A block of keys or values is one of these for each such part of a head.
using Tile = Floats[kKeys];

EDGESPEC_INLINE void prefetch(const History& history, int position) {
  const char* row = history.at(position);
  for (size_t i = 0; i < history.row.bytes(); i += kCacheLine) __builtin_prefetch(row + i);
}

// Puts the parts of a row `stride` vectors apart.
EDGESPEC_INLINE void load_padded(Numbers from, int width, Floats* to, int stride) {
  int i = 0;
  for (; i + kSlice * kLanes <= width; i += kSlice * kLanes) {
    EDGESPEC_UNROLL
    for (int v = 0; v < kSlice; ++v, to += stride) *to = load(from + (i + v * kLanes));
  }
  for (; i < parts_of(width) * kLanes; i += kLanes, to += stride)
    *to = i < width ? load(from + i, width - i) : Floats{};
}

template <int Bits>
EDGESPEC_INLINE void decode_padded(const char* row, int width, Floats* to, int stride) {
  for (int i = 0; i < width; i += kCodeGroup, row += RowFormat::group_bytes(Bits)) {
    decode_group<Bits>(row, to, stride);
    to += kGroupVectors * stride;
  }
  for (int part = width / kLanes; part < parts_of(width); ++part, to += stride) *to = Floats{};
}

// Converts the positions from `first` on. The next stretch is fetched meanwhile, as several streams.
template <Format F, int Bits = 0>
void load_block_as(History history, int first, int end, Tile* block) {
  history.row.format = F, history.row.bits = Bits;
  for (int key = 0; key < kKeys; ++key) {
    const unsigned position = first + key, within = position % kStretch;
    const int upcoming = position - within + kStretch + within % kStreams * (kStretch / kStreams) + within / kStreams;
    if (upcoming < end) prefetch(history, upcoming);
    const char* row = history.at(std::min<int>(position, end - 1));
    if constexpr (Bits) {
      decode_padded<Bits>(row, history.row.width, &block[0][key], kKeys);
    } else {
      load_padded({row, F}, history.row.width, &block[0][key], kKeys);
    }
  }
}

void load_block(const History& history, int first, int end, Tile* block) {
  if (history.row.bits == 8) return load_block_as<Format::f32, 8>(history, first, end, block);
  if (history.row.bits == 4) return load_block_as<Format::f32, 4>(history, first, end, block);
  if (history.row.format == Format::f16) return load_block_as<Format::f16>(history, first, end, block);
  if (history.row.format == Format::bf16) return load_block_as<Format::bf16>(history, first, end, block);
  load_block_as<Format::f32>(history, first, end, block);
}

EDGESPEC_INLINE void score(const Floats* query, const Tile* keys, int parts, float* scores) {
  for (int first = 0; first < kKeys; first += kLanes) {
    Floats dots[kLanes];
    EDGESPEC_UNROLL
    for (int key = 0; key < kLanes; ++key) dots[key] = query[0] * keys[0][first + key];
    for (int part = 1; part < parts; ++part) {
      EDGESPEC_UNROLL
      for (int key = 0; key < kLanes; ++key) dots[key] = fma(query[part], keys[part][first + key], dots[key]);
    }
    store(scores + first, lane_sums(dots));
  }
}

// Adds the values from `from` to `to` of a block, for queries whose weights lie `span` apart.
template <int Queries>
EDGESPEC_INLINE void mix(const float* weights, size_t span, const Tile* values, int from, int to, int parts,
                         Floats* out) {
  for (int part = 0; part < parts; part += kSlice) {
    Floats sums[Queries * kSlice];
    EDGESPEC_UNROLL
    for (int i = 0; i < Queries * kSlice; ++i) sums[i] = out[i / kSlice * parts + part + i % kSlice];
    for (int key = from; key < to; ++key) {
      EDGESPEC_UNROLL
      for (int i = 0; i < Queries * kSlice; ++i) {
        sums[i] = fma(splat(weights[i / kSlice * span + key]), values[part + i % kSlice][key], sums[i]);
      }
    }
    EDGESPEC_UNROLL
    for (int i = 0; i < Queries * kSlice; ++i) out[i / kSlice * parts + part + i % kSlice] = sums[i];
  }
}

void attend_together(const Head& head, float scale) {
  const auto queries = head.queries;
  const int count = queries.size(), key_parts = parts_of(head.keys.row.width),
            value_parts = parts_of(head.values.row.width);
  int begin = queries[0].begin, end = queries[0].end;
  for (const Query& query : queries) begin = std::min(begin, query.begin), end = std::max(end, query.end);
  const size_t span = round_up(end - begin, kKeys) + kKeys;

  const Scratch<Floats> scratch(count * (key_parts + value_parts + span / kLanes) +
                                kKeys * std::max(key_parts, value_parts));
  Floats *vectors = scratch.get(), *outs = vectors + count * key_parts, *scores = outs + count * value_parts;
  Tile* block = reinterpret_cast<Tile*>(scores + count * span / kLanes);
  auto scores_at = [&](int q, int position) {
    return reinterpret_cast<float*>(scores) + q * span + (position - begin);
  };

  for (int i = 0; i < kStretch / 4; ++i) {
    for (int position = begin + i; position < std::min(end, begin + kStretch); position += kStretch / 4) {
      prefetch(head.keys, position), prefetch(head.values, position);
    }
  }
  for (int q = 0; q < count; ++q) load_padded(queries[q].vector, head.keys.row.width, vectors + q * key_parts, 1);
  for (int first = begin; first < end; first += kKeys) {
    load_block(head.keys, first, end, block);
    for (int q = 0; q < count; ++q) {
      if (first < queries[q].end) score(vectors + q * key_parts, block, key_parts, scores_at(q, first));
    }
  }

  float totals[kQueries];
  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    for (int position = query.begin; query.mask && position < query.end; ++position) {
      if (!query.mask[position]) *scores_at(q, position) = kHidden;
    }
    totals[q] = query.begin < query.end ? exponentiate(scores_at(q, query.begin), query.end - query.begin, scale) : 1;
  }

  std::fill_n(outs, count * value_parts, Floats{});
  for (int first = begin; first < end; first += kKeys) {
    load_block(head.values, first, end, block);
    auto sees_all = [&](int q) { return q < count && queries[q].begin <= first && first + kKeys <= queries[q].end; };
    for (int q = 0; q < count; ++q) {
      if (sees_all(q) && sees_all(q + 1)) {
        mix<2>(scores_at(q, first), span, block, 0, kKeys, value_parts, outs + q * value_parts);
        ++q;
      } else {
        const int from = std::max(0, queries[q].begin - first), to = std::min(kKeys, queries[q].end - first);
        mix<1>(scores_at(q, first), span, block, from, to, value_parts, outs + q * value_parts);
      }
    }
  }
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < head.values.row.width; i += kLanes) {
      store(queries[q].out + i, outs[q * value_parts + i / kLanes] / totals[q], head.values.row.width - i);
    }
  }
}

}  // namespace

template <>
void write_row<kIsa>(Numbers from, const RowFormat& format, void* to) {
  if (!format.bits) return convert<kIsa>(from, {to, format.format}, format.width);
  char* group = static_cast<char*>(to);
  for (int i = 0; i < format.width; i += kCodeGroup, group += RowFormat::group_bytes(format.bits)) {
    format.bits == 8 ? encode_group<8>(from + i, group) : encode_group<4>(from + i, group);
  }
}

template <>
void read_row<kIsa>(const void* from, const RowFormat& format, Numbers to) {
  if (!format.bits) return convert<kIsa>({from, format.format}, to, format.width);
  const char* group = static_cast<const char*>(from);
  for (int i = 0; i < format.width; i += kCodeGroup, group += RowFormat::group_bytes(format.bits)) {
    Floats values[kGroupVectors];
    format.bits == 8 ? decode_group<8>(group, values, 1) : decode_group<4>(group, values, 1);
    for (int v = 0; v < kGroupVectors; ++v) store(to + (i + v * kLanes), values[v]);
  }
}

template <>
void attend<kIsa>(std::span<const Head> heads, float scale) {
  std::vector<Head> tasks;
  for (const Head& head : heads) {
    // With few heads, their queries are split further so that every thread has work.
    const int count = head.queries.size(), parts = ceil_div(thread_count(), heads.size());
    const int size = std::min(kQueries, ceil_div(count, parts));
    for (int first = 0; first < count; first += size) {
      tasks.push_back({head.keys, head.values, head.queries.subspan(first, std::min(size, count - first))});
    }
  }
  parallel_for(tasks.size(), [&](int task) { attend_together(tasks[task], scale); });
}

}  // namespace edgespec
