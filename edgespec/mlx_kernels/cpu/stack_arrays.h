// A sequence's pages and its part of a pass, as MLX arrays.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <tuple>

#include "extension.h"
#include "stack.h"

namespace edgespec {

using Arrays = std::vector<mx::array>;

class PagePool {
 public:
  explicit PagePool(const LayerPool& pool) : pool(pool) {}

  mx::Shape shape(int positions = kPage) const {
    return {pool.layers, 2, pool.key_heads, positions, pool.row.bits ? int(pool.row.bytes()) : pool.row.width};
  }

  mx::Dtype dtype() const {
    return pool.row.bits ? mx::uint8 : pool.row.format == Format::f32 ? mx::float32 : mx::float16;
  }

  // A page that starts with the first `count` positions of `source`. The rest is not initialized.
  mx::array new_page(const std::optional<mx::array>& source, int count) const {
    const int held = source && source->ndim() == 5 ? source->shape(3) : 0;
    require(!source || (source->shape() == shape(held) && source->dtype() == dtype() && count > 0 &&
                        count <= std::min(held, kPage)),
            "The page does not fit the model.");
    const size_t heads = pool.layers * 2 * pool.key_heads, row = pool.row.bytes();
    auto kernel = [=](const Buffers& in, const Buffers& out) {
      for (size_t head = 0; held && head < heads; ++head) {
        std::memcpy(out[0].as<char>() + head * kPage * row, in[0].as<char>() + head * held * row, count * row);
      }
    };
    return lazy("NewPage", source ? Arrays{*source} : Arrays{}, {{shape(), dtype()}}, kernel)[0];
  }

  // Checks the latest pages of a sequence, which must reach from what `position` sees to `end`.
  void check(const Arrays& pages, int position, int end) const {
    const int dropped = ceil_div(end, kPage) - int(pages.size());
    require(dropped >= 0 && dropped * kPage <= first_seen(position), "The pages do not fit the rows.");
    for (const auto& page : pages) {
      require(page.shape() == shape() && page.dtype() == dtype(), "The page does not fit the model.");
    }
  }

  int first_seen(int position) const { return pool.window ? std::max(0, position + 1 - pool.window) : 0; }

  const LayerPool pool;
};

// Takes the buffers of a kernel in the order in which they were listed.
class BufferQueue {
 public:
  explicit BufferQueue(const Buffers& buffers) : next_(buffers.data()) {}
  const Buffer& take() { return *next_++; }

  // The last `held` of the pages up to `end`.
  std::vector<void*> take_pages(int held, int end) {
    std::vector<void*> pages(ceil_div(end, kPage) - held);
    while (held--) pages.push_back(take().data);
    return pages;
  }

 private:
  const Buffer* next_;
};

// One sequence's part of a pass, as `Part` in models/runners/fused/runner.py has it.
using GivenPart = std::tuple<mx::array, int, int, std::vector<Arrays>, mx::array, std::optional<mx::array>, bool,
                             std::optional<mx::array>, std::vector<int>, std::optional<mx::array>>;

// What a kernel must remember of that. Its arrays arrive as buffers.
struct PartShape {
  int rows, scored, position;
  std::vector<int> pages_held;
  bool recurrent, taped, embedded, continued;
  std::vector<int> places;

  Part bind(BufferQueue& in, BufferQueue& out) const {
    in.take();  // only waited for
    Part part{in.take().as<int32_t>(), rows, scored, position};
    for (int held : pages_held) part.pages.push_back(in.take_pages(held, position + rows));
    if (recurrent) part.states = {in.take().as<float>(), out.take().as<float>()};
    if (taped) part.tape = out.take().as<float>();
    if (embedded) part.embeddings = in.take().numbers();
    if (continued) part.hidden = in.take().as<float>();
    if (!places.empty()) part.places = places.data();
    return part;
  }
};

}  // namespace edgespec
