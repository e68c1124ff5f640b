// Attention whose result for a query depends only on the run of keys that it sees: not on the other queries, nor on
// where in memory that run starts, nor on what is masked before and after it.
#pragma once

#include <span>

#include "formats.h"
#include "isa.h"

namespace edgespec {

constexpr int kCodeGroup = 32;  // numbers of a quantized row that share a scale and a bias

// How one key or one value is stored. A quantized one is groups of codes, each followed by its scale and its bias in
// bfloat16. Byte i of a 4-bit group holds codes i and i + 16.
struct RowFormat {
  int width;
  Format format;
  int bits = 0;  // 4 or 8, or 0 for floats

  static constexpr size_t group_bytes(int bits) { return kCodeGroup * bits / 8 + 4; }
  size_t bytes() const { return bits ? width / kCodeGroup * group_bytes(bits) : width * size_of(format); }
  bool operator==(const RowFormat&) const = default;
};

template <Isa>
void write_row(Numbers from, const RowFormat& format, void* to);

template <Isa>
void read_row(const void* from, const RowFormat& format, Numbers to);

// The keys or the values of one head, by position. They lie in pages of 2^page_bits positions.
struct History {
  void* const* pages;
  int page_bits;
  ptrdiff_t offset, stride;  // in bytes: of the head in a page, and between positions
  RowFormat row;

  char* at(int position) const {
    return static_cast<char*>(pages[position >> page_bits]) + offset + (position & ((1 << page_bits) - 1)) * stride;
  }
};

struct Query {
  Numbers vector, out;
  int begin, end;              // the positions that it sees
  const bool* mask = nullptr;  // by position, if it does not see all of those
};

// Queries that share a key head.
struct Head {
  History keys, values;
  std::span<const Query> queries;
};

template <Isa>
void attend(std::span<const Head> heads, float scale);

}  // namespace edgespec
