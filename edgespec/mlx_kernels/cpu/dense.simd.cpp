#include "dense.h"

#include <algorithm>
#include <vector>

#include "rows.h"
#include "scratch.h"
#include "simd.h"
#include "softmax.h"
#include "threads.h"

namespace edgespec {
namespace {

// A tile of the result stays in registers.
constexpr int kTileRows = 6, kTileVectors = kManyRegisters ? 4 : 2;
constexpr int kStrip = kTileVectors * kLanes;  // columns of a tile
constexpr int kColumns = 128, kDepth = 384;    // of the part of a matrix that stays in the second-level cache
constexpr int kProductRows = 32 * kTileRows, kQueryRows = 4 * kTileRows;  // in a task

// The right-hand matrix of a product, as [strip][depth][kStrip], with zeros past its last column.
class Strips {
 public:
  Strips(int depth, int columns) : depth(depth), columns(columns), data_(size_t(depth) * round_up(columns, kStrip)) {}

  float* at(int row, int column) const { return data_.get() + size_t(column) * depth + size_t(row) * kStrip; }

  // Fills the strip that starts at column `first`, from a matrix whose rows are those columns.
  void fill_transposed(int first, const float* from, size_t stride) const {
    const int count = std::min(kStrip, columns - first);
    for (int row = 0; row < depth; ++row) {
      for (int i = 0; i < kStrip; ++i) at(row, first)[i] = i < count ? from[i * stride + row] : 0;
    }
  }

  void fill(int first, const float* from, size_t stride) const {
    for (int row = 0; row < depth; ++row) {
      std::fill_n(at(row, first), kStrip, 0.f);
      std::copy_n(from + row * stride + first, std::min(kStrip, columns - first), at(row, first));
    }
  }

  int depth, columns;

 private:
  Scratch<float> data_;
};

template <class T>
struct Rows {
  T* data;
  size_t stride;

  T* operator[](size_t row) const { return data + row * stride; }
  Rows from(int row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

// How the numbers of a product are held. `pack` writes a row as words, and returns the scale that they have lost.
struct InFloats {
  static constexpr int kInWord = 1;
  using Sums = Floats;

  static float pack(Numbers row, int count, float* words) {
    convert<kIsa>(row, words, count);
    return 1;
  }
  EDGESPEC_INLINE static void add(Sums& sums, Floats a, Floats b) { sums = fma(a, b, sums); }
};

#if defined(EDGESPEC_ISA_avx512) || defined(EDGESPEC_ISA_avx2)

// Pairs of 16-bit integers, which x86 multiplies twice as fast. A row is scaled to a length of 32767, so neither a
// number nor any dot product overflows. What rounding loses is about a tenth of what it would in bfloat16.
struct InShorts {
  static constexpr int kInWord = 2;
  using Sums = Ints;

  static float pack(Numbers row, int count, float* words) {
    Floats squares{};
    for (int i = 0; i < count; i += kLanes) squares = fma(load(row + i, count - i), load(row + i, count - i), squares);
    const float scale = std::sqrt(reduce(squares, plus)) / 32767, inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int i = 0; i < count; i += 2 * kLanes) {
      Halves shorts[2] = {};
      for (int half = 0, at = i; half < 2 && at < count; ++half, at += kLanes) {
        shorts[half] = __builtin_convertvector(rounded(load(row + at, count - at) * inverse), Halves);
      }
      store(words + i / 2, read<Floats>(shorts), ceil_div(count - i, 2));
    }
    return scale;
  }
  EDGESPEC_INLINE static void add(Sums& sums, Floats a, Floats b) {
#if defined(EDGESPEC_ISA_avx512)
    sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#else
    Ints total = sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm volatile("" : "+x"(total));  // or the compiler puts off the additions and runs out of registers
    sums = total;
#endif
  }
};
using Fastest = InShorts;

#else
using Fastest = InFloats;
#endif

// Adds up to kTileRows rows of x times one strip to `out`.
template <class Held>
[[gnu::noinline]] void add_tile(Rows<const float> x, int rows, const float* strip, int depth, Rows<float> out,
                                int columns) {
  const float* inputs[kTileRows];
  for (int row = 0; row < kTileRows; ++row) inputs[row] = x[std::min(row, rows - 1)];
  for (int row = 0; row < rows; ++row) __builtin_prefetch(out[row]);
  typename Held::Sums sums[kTileRows][kTileVectors] = {};
#pragma GCC unroll 1
  for (size_t at = 0; at < size_t(depth); ++at, strip += kStrip) {
    EDGESPEC_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      const Floats input = splat(inputs[row][at]);
      EDGESPEC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) Held::add(sums[row][v], input, load(strip + v * kLanes));
    }
  }
  auto add_sums = [&](int rows, int columns) __attribute__((always_inline)) {
    EDGESPEC_UNROLL
    for (int i = 0; i < kTileRows * kTileVectors; ++i) {
      const int row = i / kTileVectors, v = i % kTileVectors, left = columns - v * kLanes;
      if (row >= rows || left <= 0) continue;
      float* to = out[row] + v * kLanes;
      store(to, load(to, left) + __builtin_convertvector(sums[row][v], Floats), left);
    }
  };
  if (rows == kTileRows && columns >= kStrip) return add_sums(kTileRows, kStrip);  // which compiles without tests
  add_sums(rows, columns);
}

// Adds the product with the kColumns columns from `first` on to the same columns of `out`.
template <class Held>
void add_product(Rows<const float> x, int rows, const Strips& right, int first, Rows<float> out) {
  for (int at = 0; at < right.depth; at += kDepth) {
    for (int row = 0; row < rows; row += kTileRows) {
      for (int column = first; column < std::min(first + kColumns, right.columns); column += kStrip) {
        add_tile<Held>(x.from(row, at), std::min(kTileRows, rows - row), right.at(at, column),
                       std::min(kDepth, right.depth - at), out.from(row, column), right.columns - column);
      }
    }
  }
}

void attend_rows(Rows<const float> queries, int rows, const Strips& keys, const Strips& values, float scale,
                 Rows<float> out) {
  const int count = keys.columns, width = values.columns;
  std::vector<float> memory(size_t(rows) * (count + kStrip));
  const Rows<float> scores{memory.data(), size_t(count + kStrip)};
  for (int first = 0; first < count; first += kColumns) add_product<InFloats>(queries, rows, keys, first, scores);
  float totals[kQueryRows];
  for (int row = 0; row < rows; ++row) {
    totals[row] = exponentiate(scores[row], count, scale);
    std::fill_n(out[row], width, 0.f);
  }
  for (int first = 0; first < width; first += kColumns) {
    add_product<InFloats>({scores.data, scores.stride}, rows, values, first, out);
  }
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < width; ++i) out[row][i] /= totals[row];
  }
}

template <class Held>
void multiply_as(const DenseProduct& p) {
  const int depth = ceil_div(p.inputs, Held::kInWord);
  const Strips weights(depth, p.outputs);
  std::vector<float> row_scales(p.rows), column_scales(p.outputs);
  parallel_for(ceil_div(p.outputs, kStrip), [&](int strip) {
    const Scratch<float> words(kStrip * depth);
    for (ptrdiff_t column = strip * kStrip, i = 0; i < kStrip && column < p.outputs; ++column, ++i) {
      column_scales[column] = Held::pack(p.weights + column * p.inputs, p.inputs, words.get() + i * depth);
    }
    weights.fill_transposed(strip * kStrip, words.get(), depth);
  });
  const size_t stride = depth + kLanes;  // so that the rows of a tile fall in different sets of the cache
  const Scratch<float> x(p.rows * stride);
  parallel_for(p.rows, [&](size_t row) {
    row_scales[row] = Held::pack(p.x + row * p.inputs, p.inputs, x.get() + row * stride);
  });

  const Rows<float> out{p.out, size_t(p.outputs)};
  const int parts = ceil_div(p.outputs, kColumns);
  parallel_for(parts * ceil_div(p.rows, kProductRows), [&](int task) {
    const int top = task / parts * kProductRows, rows = std::min(kProductRows, p.rows - top);
    const int first = task % parts * kColumns, end = std::min(first + kColumns, p.outputs);
    for (int row = top; row < top + rows; ++row) std::fill(out[row] + first, out[row] + end, 0.f);
    add_product<Held>({x.get() + top * stride, stride}, rows, weights, first, out.from(top));
    for (int row = top; row < top + rows; ++row) {
      for (int i = first; i < end; i += kLanes) {
        const Floats scales = load(&column_scales[i], end - i) * row_scales[row];
        const Floats bias = p.bias ? load(p.bias + i, end - i) : Floats{};
        store(out[row] + i, fma(load(out[row] + i, end - i), scales, bias), end - i);
      }
    }
  });
}

}  // namespace

template <>
void multiply_densely<kIsa>(const DenseProduct& product) {
  product.weights.format == Format::f32 ? multiply_as<InFloats>(product) : multiply_as<Fastest>(product);
}

template <>
void attend_densely<kIsa>(const DenseAttention& a) {
  std::vector<Strips> keys, values;
  for (int head = 0; head < a.key_heads; ++head)
    keys.emplace_back(a.width, a.rows), values.emplace_back(a.rows, a.width);
  parallel_for(a.key_heads, [&](int head) {
    const size_t start = head * a.width, stride = a.key_heads * a.width;
    for (int first = 0; first < a.rows; first += kStrip) {
      keys[head].fill_transposed(first, a.keys + start + first * stride, stride);
    }
    for (int first = 0; first < a.width; first += kStrip) values[head].fill(first, a.values + start, stride);
  });
  const Rows<const float> queries{a.queries, size_t(a.heads) * a.width};
  const Rows<float> out{a.out, queries.stride};
  const int chunks = ceil_div(a.rows, kQueryRows);
  parallel_for(a.heads * chunks, [&](int task) {
    const int head = task / chunks, shared = head / (a.heads / a.key_heads), top = task % chunks * kQueryRows;
    attend_rows(queries.from(top, head * a.width), std::min(kQueryRows, a.rows - top), keys[shared], values[shared],
                a.scale, out.from(top, head * a.width));
  });
}

}  // namespace edgespec
