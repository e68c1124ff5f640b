// Attention whose result for a query depends only on the run of keys that it sees: not on the other queries, nor on
// where in memory that run starts, nor on what is masked before and after it.
#pragma once

#include <span>

#include "formats.h"
#include "isa.h"

namespace edgespec {

// The keys or the values of one head, by position. They lie in pages of 2^page_bits positions.
struct History {
  void* const* pages;
  int page_bits;
  ptrdiff_t offset, stride;  // in numbers: of the head in a page, and between positions
  int width;
  Format format;

  Numbers at(int position) const {
    return Numbers{pages[position >> page_bits], format} + (offset + (position & ((1 << page_bits) - 1)) * stride);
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
