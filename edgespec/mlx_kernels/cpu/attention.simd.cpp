#include "attention.h"

#include <algorithm>
#include <vector>

#include "cache_codes.h"
#include "history.h"
#include "rows.h"
#include "scratch.h"
#include "simd.h"
#include "softmax.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kQueries = 96;                          // that share one reading of the keys and values
constexpr int kTileQueries = kManyRegisters ? 6 : 3;  // whose sums for one slice stay in registers
constexpr int kKeys = std::max(32, kSlice* kLanes);   // positions that are converted to float32 at a time
constexpr int kKeyVectors = kKeys / kLanes;

// Both products of attention: out[q] = the sum of left[q][i] * right[i], for i from `from` to `to`, in that order.
// So a query's result is the same in a tile of any shape.
template <int Queries, int Vectors, bool Accumulate>
[[gnu::noinline]] void multiply_tile(Grid left, Grid right, int from, int to, Grid out) {
  Floats sums[Queries][Vectors];
  EDGESPEC_UNROLL
  for (int q = 0; q < Queries; ++q) {
    EDGESPEC_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[q][v] = Accumulate ? out[q][v] : Floats{};
  }
#pragma GCC unroll 2
  for (int i = from; i < to; ++i) {
    Floats factors[Queries];
    EDGESPEC_UNROLL
    for (int q = 0; q < Queries; ++q) factors[q] = splat(left.floats(q)[i]);
    EDGESPEC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats shared = in_register(right[i][v]);
      EDGESPEC_UNROLL
      for (int q = 0; q < Queries; ++q) sums[q][v] = fma(factors[q], shared, sums[q][v]);
    }
  }
  EDGESPEC_UNROLL
  for (int q = 0; q < Queries; ++q) {
    EDGESPEC_UNROLL
    for (int v = 0; v < Vectors; ++v) out[q][v] = sums[q][v];
  }
}

// For up to `Most` queries, and whole slices. A sole query takes two at once, or each sum would wait for its last term.
template <bool Accumulate, int Most = kTileQueries>
EDGESPEC_INLINE void multiply_queries(int count, Grid left, Grid right, int from, int to, int vectors, Grid out) {
  if constexpr (Most > 1) {
    if (count < Most) return multiply_queries<Accumulate, Most - 1>(count, left, right, from, to, vectors, out);
  }
  int v = 0;
  for (; Most == 1 && v + 2 * kSlice <= vectors; v += 2 * kSlice) {
    multiply_tile<1, 2 * kSlice, Accumulate>(left, right.from(0, v), from, to, out.from(0, v));
  }
  for (; v < vectors; v += kSlice) {
    multiply_tile<Most, kSlice, Accumulate>(left, right.from(0, v), from, to, out.from(0, v));
  }
}

// The queries in the next tile, of so many that are left. The last two tiles are about equal.
constexpr int tile_height(int left) { return left <= kTileQueries ? left : std::min(kTileQueries, (left + 1) / 2); }

// The vectors of a head, in whole slices.
constexpr int parts_of(int width) { return round_up(ceil_div(width, kLanes), kSlice); }

// Some queries of one head, with their working memory.
class Task {
 public:
  explicit Task(const Head& head) : head_(head) {}

  void run(float scale) {
    for (int i = 0; i < kStretch / 4; ++i) {
      for (int position = begin_ + i; position < std::min(end_, begin_ + kStretch); position += kStretch / 4) {
        prefetch(head_.keys, position), prefetch(head_.values, position);
      }
    }
    score();
    float totals[kQueries];
    for (int q = 0; q < count_; ++q) totals[q] = weigh(q, scale);
    mix();
    const int width = head_.values.row.width;
    for (int q = 0; q < count_; ++q) {
      for (int i = 0; i < width; i += kLanes) store(queries_[q].out + i, outs_[q][i / kLanes] / totals[q], width - i);
    }
  }

 private:
  void score() {
    const int width = head_.keys.row.width;
    const Grid keys{block_, kKeyVectors};
    for (int q = 0; q < count_; ++q) convert<kIsa>(queries_[q].vector, vectors_.floats(q), width);
    for (int first = begin_; first < end_; first += kKeys) {
      with_reader(head_.keys, end_, [&](const auto& reader) { reader.read_columns(first, kKeys, keys); });
      for (int q = 0, height; q < count_; q += height) {
        height = tile_height(count_ - q);
        const int end = std::ranges::max(queries_.subspan(q, height), {}, &Query::end).end;
        const int vectors = std::min(kKeyVectors, ceil_div(end - first, kLanes));
        const Grid scores = scores_.from(q, (first - begin_) / kLanes);
        multiply_queries<false>(height, vectors_.from(q), keys, 0, width, vectors, scores);
      }
    }
  }

  // Turns a query's scores into weights, and returns their sum.
  float weigh(int q, float scale) {
    const Query& query = queries_[q];
    float* scores = scores_.floats(q);
    for (int position = query.begin; query.mask && position < query.end; ++position) {
      if (!query.mask[position]) scores[position - begin_] = kHidden;
    }
    return query.begin < query.end ? exponentiate(scores + (query.begin - begin_), query.end - query.begin, scale) : 1;
  }

  // A query never touches a value outside its own run, which might not be finite.
  void mix() {
    const Grid values{block_, value_parts_};
    std::fill_n(outs_.data, count_ * value_parts_, Floats{});
    for (int first = begin_; first < end_; first += kKeys) {
      const int positions = std::min(kKeys, end_ - first);
      with_reader(head_.values, end_, [&](const auto& reader) { reader.read_rows(first, positions, values); });
      const Grid weights = scores_.from(0, (first - begin_) / kLanes);
      auto seen_by = [&](int q) {
        return std::pair(std::max(0, queries_[q].begin - first), std::min(kKeys, queries_[q].end - first));
      };
      for (int q = 0, alike; q < count_; q += alike) {
        const auto seen = seen_by(q);
        alike = 1;
        while (alike < tile_height(count_ - q) && seen_by(q + alike) == seen) ++alike;
        if (seen.first >= seen.second) continue;
        for (int i = 0; i < alike * kKeys; i += kCacheLine / sizeof(float)) {
          __builtin_prefetch(weights.floats(q + i / kKeys) + kKeys + i % kKeys);
        }
        multiply_queries<true>(alike, weights.from(q), values, seen.first, seen.second, value_parts_, outs_.from(q));
      }
    }
  }

  const Head& head_;
  const std::span<const Query> queries_ = head_.queries;
  const int count_ = queries_.size();
  const int begin_ = std::ranges::min(queries_, {}, &Query::begin).begin;
  const int end_ = std::ranges::max(queries_, {}, &Query::end).end;
  const size_t key_parts_ = parts_of(head_.keys.row.width), value_parts_ = parts_of(head_.values.row.width);
  // Vectors in a row of scores. The padding is for the softmax, and an odd count of blocks spreads the rows in the
  // cache.
  const size_t span_ = ((ceil_div(end_ - begin_, kKeys) + 1) | 1) * kKeyVectors;

  const size_t block_size_ = kKeys * std::max(key_parts_, value_parts_);
  const Scratch<Floats> memory_{block_size_ + count_ * (key_parts_ + value_parts_ + span_)};
  Floats* const block_ = memory_.get();
  const Grid vectors_{block_ + block_size_, key_parts_};
  const Grid outs_{vectors_[count_], value_parts_};
  const Grid scores_{outs_[count_], span_};
};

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
  const char* row = static_cast<const char*>(from);
  for (int v = 0; v < format.width / kLanes; ++v) {
    store(to + v * kLanes, format.bits == 8 ? decode_vector<8>(row, v) : decode_vector<4>(row, v));
  }
}

template <>
void attend<kIsa>(std::span<const Head> heads, float scale) {
  std::vector<Head> tasks;
  for (const Head& head : heads) {
    // With few heads, their queries are split further so that every thread has work.
    const int count = head.queries.size(),
              parts = std::max(ceil_div(thread_count(), heads.size()), ceil_div(count, kQueries));
    const int size = ceil_div(count, parts);
    for (int first = 0; first < count; first += size) {
      tasks.push_back({head.keys, head.values, head.queries.subspan(first, std::min(size, count - first))});
    }
  }
  parallel_for(tasks.size(), [&](int task) { Task(tasks[task]).run(scale); });
}

}  // namespace edgespec
