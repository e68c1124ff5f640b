// The fused step, as operations on MLX arrays.
#include <nanobind/stl/tuple.h>

#include "stack_arrays.h"
#include "stack_reader.h"
#include "threads.h"

namespace edgespec {
namespace {

class FusedModel {
 public:
  FusedModel(nb::handle model, const std::optional<mx::array>& control, int kv_bits)
      : stack_(std::make_shared<HeldStack>(model, control, kv_bits)) {
    for (const LayerPool& pool : stack_->pools) pools.emplace_back(pool);
  }

  // Logits, features, the residual stream if it `hands_on`, an array that is ready once the pages are written, and then
  // each part's state and tape, if it has them. The pages must be row-major.
  Arrays step(const std::vector<GivenPart>& batch, const std::vector<int>& taps, bool hands_on) const {
    for (int tap : taps) {
      require(tap >= kFinalTap && tap <= int(stack_->layers.size()), "The model has no such layer to tap.");
    }
    Arrays inputs;
    std::vector<Result> results;
    std::vector<PartShape> parts;
    int rows = 0, scored = 0;
    for (const GivenPart& given : batch) {
      parts.push_back(add_part(given, inputs, results));
      rows += parts.back().rows, scored += parts.back().scored;
    }
    const Result logits{{scored, stack_->head.outputs}, mx::float32};
    const Result features{{rows, int(taps.size()) * stack_->embedding.inputs}, stack_->dtype};
    const Result hidden{{hands_on ? rows : 0, stack_->embedding.inputs}, mx::float32};
    results.insert(results.begin(), {logits, features, hidden, {{}, mx::bool_}});
    auto kernel = [stack = stack_, parts, taps, hands_on](const Buffers& inputs, const Buffers& outputs) {
      BufferQueue in(inputs), out(outputs);
      Pass pass{{}, taps, out.take().as<float>(), out.take().numbers(), out.take().as<float>()};
      if (!hands_on) pass.hidden = nullptr;
      *out.take().as<bool>() = true;
      for (const PartShape& part : parts) pass.parts.push_back(part.bind(in, out));
      run(*stack, pass);
    };
    return lazy("FusedStep", std::move(inputs), results, kernel, Layout::strided);
  }

  mx::array replay_rows(const mx::array& state, const mx::array& tape, int rows) const {
    check_state(state);
    require(tape.dtype() == mx::float32 && tape.ndim() == 2 && size_t(tape.shape(1)) == stack_->sizes.tape &&
                rows > 0 && rows <= tape.shape(0),
            "The tape does not have those rows.");
    return lazy("Replay", {state, tape}, {{state.shape(), mx::float32}},
                [stack = stack_, rows](const Buffers& in, const Buffers& out) {
                  replay(*stack, in[1].as<float>(), rows, {in[0].as<float>(), out[0].as<float>()});
                })[0];
  }

  int pool_of(size_t layer) const { return stack_->attention_of(layer).pool; }

  // The keys and the values that the last of `length` rows saw in a layer, each [1, key heads, rows, width].
  Arrays attended(size_t layer, Arrays pages, const mx::array& written, int length) const {
    const PagePool& own = pools[pool_of(layer)];
    require(length > 0, "The cache is empty.");
    own.check(pages, length - 1, length);
    const int begin = own.first_seen(length - 1), rows = length - begin, held = pages.size();
    const Result result{{1, own.pool.key_heads, rows, own.pool.row.width}, stack_->dtype};
    auto kernel = [=, pool = own.pool, slot = stack_->attention_of(layer).slot](const Buffers& in, const Buffers& out) {
      const auto pointers = BufferQueue(in).take_pages(held, length);
      parallel_for(2 * pool.key_heads, [&](int task) {
        const History history = pool.history(pointers.data(), slot, task % 2, task / 2);
        for (ptrdiff_t row = 0; row < rows; ++row) {
          const Numbers to = out[task % 2].numbers() + (ptrdiff_t(task / 2) * rows + row) * pool.row.width;
          with_isa([&]<Isa I> { read_row<I>(history.at(begin + row), pool.row, to); });
        }
      });
    };
    pages.push_back(written);
    return lazy("Attended", std::move(pages), {result, result}, kernel, Layout::strided);
  }

  int state_size() const { return stack_->sizes.state; }

  std::vector<PagePool> pools;

 private:
  PartShape add_part(const GivenPart& given, Arrays& inputs, std::vector<Result>& results) const {
    const auto& [tokens, scored, position, pages, written, state, taped, embeddings, places, hidden] = given;
    const int rows = tokens.size();
    require(rows > 0 && scored >= 0 && scored <= rows && position >= 0, "The rows do not fit their counts.");
    require(places.empty() || places.size() == size_t(kAxes) * rows, "The positions do not fit the rows.");
    require(pages.size() == pools.size() && state.has_value() == (stack_->sizes.tape > 0) && (state || !taped),
            "The cache does not fit the model.");
    PartShape part{rows,  scored, position, {}, state.has_value(), taped, embeddings.has_value(), hidden.has_value(),
                   places};
    inputs.insert(inputs.end(), {written, mx::contiguous(mx::astype(tokens, mx::int32))});
    for (size_t i = 0; i < pools.size(); ++i) {
      pools[i].check(pages[i], position, position + rows);
      inputs.insert(inputs.end(), pages[i].begin(), pages[i].end());
      part.pages_held.push_back(pages[i].size());
    }
    if (state) {
      check_state(*state);
      inputs.push_back(mx::contiguous(*state));
      results.push_back({state->shape(), mx::float32});
    }
    if (taped) results.push_back({{rows, int(stack_->sizes.tape)}, mx::float32});
    if (embeddings) {
      require(is_float(*embeddings) && embeddings->shape() == mx::Shape{rows, stack_->embedding.inputs},
              "The embeddings do not fit the rows.");
      inputs.push_back(mx::contiguous(*embeddings));
    }
    if (hidden) {
      require(hidden->dtype() == mx::float32 && hidden->shape() == mx::Shape{rows, stack_->embedding.inputs},
              "The residual stream does not fit the rows.");
      inputs.push_back(mx::contiguous(*hidden));
    }
    return part;
  }

  void check_state(const mx::array& state) const {
    require(state.dtype() == mx::float32 && state.shape() == mx::Shape{state_size()},
            "The state does not fit the model.");
  }

  std::shared_ptr<const HeldStack> stack_;
};

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  nb::class_<PagePool>(m, "PagePool")
      .def_prop_ro("window", [](const PagePool& self) { return self.pool.window; })
      .def(
          "fits",
          [](const PagePool& self, const mx::array& page, int positions) {
            return page.shape() == self.shape(positions) && page.dtype() == self.dtype();
          },
          "page"_a, "positions"_a)
      .def("new_page", &PagePool::new_page, "source"_a = nb::none(), "count"_a = 0);
  nb::class_<FusedModel>(m, "FusedModel")
      .def(nb::init<nb::handle, std::optional<mx::array>, int>(), "model"_a, "control"_a.none(), "kv_bits"_a)
      .def_prop_ro(
          "pools", [](const FusedModel& self) { return self.pools; }, nb::rv_policy::move)
      .def_prop_ro("state_size", &FusedModel::state_size)
      .def("step", &FusedModel::step, "batch"_a, "taps"_a, "hands_on"_a)
      .def("replay", &FusedModel::replay_rows, "state"_a, "tape"_a, "rows"_a)
      .def("pool_of", &FusedModel::pool_of, "layer"_a)
      .def("attended", &FusedModel::attended, "layer"_a, "pages"_a, "written"_a, "length"_a);
});

}  // namespace
}  // namespace edgespec
