#include "attention.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "scratch.h"
#include "simd.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kQueries = 32;        // that share one reading of the keys and values
constexpr int kKeys = 16;           // converted to float32 at a time
constexpr int kSlice = 4 * kLanes;  // of a head's width, kept in registers; widths are padded to it
constexpr int kAhead = 32;          // positions between a prefetch and its use
constexpr float kHidden = -std::numeric_limits<float>::infinity();

EDGESPEC_INLINE void prefetch(const History& history, int position) {
  const char* row = static_cast<const char*>(history.at(position).data);
  for (size_t i = 0; i < history.width * size_of(history.format); i += kCacheLine) __builtin_prefetch(row + i);
}

EDGESPEC_INLINE void load_padded(Numbers from, int width, float* to) {
  int i = 0;
  for (; i + kSlice <= width; i += kSlice) {
    EDGESPEC_UNROLL
    for (int j = 0; j < kSlice; j += kLanes) store(to + i + j, load(from + (i + j)));
  }
  for (; i < round_up(width, kSlice); i += kLanes) store(to + i, i < width ? load(from + i, width - i) : Floats{});
}

// Converts kKeys positions, with zeros for those from `end` on.
template <Format F>
void load_block_as(History history, int first, int end, float* block) {
  history.format = F;
  const int padded = round_up(history.width, kSlice);
  for (int position = first; position < first + kKeys; ++position, block += padded) {
    if (position + kAhead < end) prefetch(history, position + kAhead);
    if (position < end) {
      load_padded(history.at(position), history.width, block);
    } else {
      std::fill_n(block, padded, 0.f);
    }
  }
}

void load_block(const History& history, int first, int end, float* block) {
  if (history.format == Format::f16) return load_block_as<Format::f16>(history, first, end, block);
  if (history.format == Format::bf16) return load_block_as<Format::bf16>(history, first, end, block);
  load_block_as<Format::f32>(history, first, end, block);
}

EDGESPEC_INLINE void score(const float* query, const float* keys, int width, float* scores) {
  for (int first = 0; first < kKeys; first += kLanes, keys += kLanes * width) {
    Floats dots[kLanes] = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats part = load(query + i);
      EDGESPEC_UNROLL
      for (int key = 0; key < kLanes; ++key) dots[key] = fma(part, load(keys + key * width + i), dots[key]);
    }
    store(scores + first, lane_sums(dots));
  }
}

// Turns scores into weights, and returns their sum. It runs on into the padding after them, leaving zeros.
float exponentiate(float* scores, int count, float scale) {
  store(scores + count, splat(kHidden));
  Floats highest = splat(kHidden), total{};
  for (int i = 0; i < count; i += kLanes) highest = larger(highest, load(scores + i));
  const float peak = reduce(highest, larger);
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = exp((load(scores + i) - peak) * scale);
    store(scores + i, weights);
    total += weights;
  }
  return reduce(total, plus);
}

EDGESPEC_INLINE void mix(const float* weights, const float* values, int count, int width, float* out) {
  for (int i = 0; i < width; i += kSlice) {
    Floats sums[4];
    EDGESPEC_UNROLL
    for (int v = 0; v < 4; ++v) sums[v] = load(out + i + v * kLanes);
    for (int key = 0; key < count; ++key) {
      EDGESPEC_UNROLL
      for (int v = 0; v < 4; ++v)
        sums[v] = fma(splat(weights[key]), load(values + key * width + i + v * kLanes), sums[v]);
    }
    EDGESPEC_UNROLL
    for (int v = 0; v < 4; ++v) store(out + i + v * kLanes, sums[v]);
  }
}

void attend_together(const Head& head, float scale) {
  const auto queries = head.queries;
  const int count = queries.size(), key_width = round_up(head.keys.width, kSlice),
            value_width = round_up(head.values.width, kSlice);
  int begin = queries[0].begin, end = queries[0].end;
  for (const Query& query : queries) begin = std::min(begin, query.begin), end = std::max(end, query.end);
  const size_t span = round_up(end - begin, kKeys) + kKeys;

  const Scratch<float> scratch(count * (key_width + value_width + span) + kKeys * std::max(key_width, value_width));
  float *vectors = scratch.get(), *outs = vectors + count * key_width, *scores = outs + count * value_width;
  float* block = scores + count * span;
  auto scores_at = [&](int q, int position) { return scores + q * span + (position - begin); };

  for (int position = begin; position < std::min(end, begin + kAhead); ++position) {
    prefetch(head.keys, position), prefetch(head.values, position);
  }
  for (int q = 0; q < count; ++q) load_padded(queries[q].vector, head.keys.width, vectors + q * key_width);
  for (int first = begin; first < end; first += kKeys) {
    load_block(head.keys, first, end, block);
    for (int q = 0; q < count; ++q) {
      if (first < queries[q].end) score(vectors + q * key_width, block, key_width, scores_at(q, first));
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

  std::fill_n(outs, count * value_width, 0.f);
  for (int first = begin; first < end; first += kKeys) {
    load_block(head.values, first, end, block);
    for (int q = 0; q < count; ++q) {
      const int from = std::max(first, queries[q].begin), to = std::min(first + kKeys, queries[q].end);
      if (from < to)
        mix(scores_at(q, from), block + (from - first) * value_width, to - from, value_width, outs + q * value_width);
    }
  }
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < head.values.width; i += kLanes) {
      store(queries[q].out + i, load(outs + q * value_width + i) / totals[q], head.values.width - i);
    }
  }
}

}  // namespace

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
