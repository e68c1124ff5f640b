// The attention and the activation of a text encoder, as operations on MLX arrays.
#include <algorithm>

#include "dense.h"
#include "encoder.h"
#include "extension.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kLongText = 96;  // rows; the threads share the heads of such a text, and take shorter ones whole

mx::array exact_gelu_op(const mx::array& x) {
  require(x.ndim() == 2 && x.size() && x.dtype() == mx::float32, "The input must be rows of float32.");
  const int rows = x.shape(0), width = x.shape(1);
  auto kernel = [=](const Buffers& in, const Buffers& out) {
    parallel_for(rows, [&](size_t row) {
      with_isa([&]<Isa I> { exact_gelu<I>(in[0].as<float>() + row * width, out[0].as<float>() + row * width, width); });
    });
  };
  return lazy("ExactGelu", {x}, {{x.shape(), mx::float32}}, kernel)[0];
}

// Arrays are [rows, heads, width], and hold texts of these lengths one after another. A row sees all of its own text.
mx::array packed_attention(const mx::array& q, const mx::array& k, const mx::array& v, const std::vector<int>& lengths,
                           float scale) {
  for (const auto& each : {q, k, v}) {
    require(each.ndim() == 3 && each.size() && each.shape() == q.shape() && each.dtype() == mx::float32 && scale > 0,
            "The queries, keys and values do not fit each other.");
  }
  std::vector<size_t> starts{0};
  for (int length : lengths) {
    require(length > 0, "A text has no rows.");
    starts.push_back(starts.back() + length);
  }
  require(starts.back() == size_t(q.shape(0)), "The lengths do not add up to the rows.");
  const int heads = q.shape(1), width = q.shape(2), texts = lengths.size();
  auto kernel = [=](const Buffers& in, const Buffers& out) {
    auto attend = [&](int text) {
      auto rows_of = [&](const Buffer& array) { return array.as<float>() + starts[text] * heads * width; };
      DenseAttention attention{lengths[text], heads, heads, width, scale};
      attention.queries = rows_of(in[0]), attention.keys = rows_of(in[1]), attention.values = rows_of(in[2]);
      attention.out = rows_of(out[0]);
      with_isa([&]<Isa I> { attend_densely<I>(attention); });
    };
    if (std::ranges::max(lengths) < kLongText) return parallel_for(texts, attend);
    for (int text = 0; text < texts; ++text) attend(text);
  };
  return lazy("PackedAttention", {q, k, v}, {{q.shape(), mx::float32}}, kernel)[0];
}

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  m.def("exact_gelu", &exact_gelu_op, "x"_a);
  m.def("packed_attention", &packed_attention, "q"_a, "k"_a, "v"_a, "lengths"_a, "scale"_a);
});

}  // namespace
}  // namespace edgespec
