// Quantizing, as an operation on MLX arrays.
#include <mlx/ops.h>

#include "extension.h"
#include "quantize.h"
#include "threads.h"
#include "weights.h"

namespace edgespec {
namespace {

// `importance` has a row for each matrix of a stack.
std::vector<mx::array> quantize(const mx::array& weights, int group, int bits,
                                const std::optional<mx::array>& importance) {
  require(weights.ndim() >= 2 && weights.size() && is_float(weights), "Only a float matrix can be quantized.");
  const Quantizing sizes{weights.shape(-1), group, bits};
  require_scheme(sizes.inputs, bits, group);
  const size_t rows = weights.size() / sizes.inputs;
  const std::vector arrays{weights, importance ? mx::astype(*importance, mx::float32) : mx::ones({sizes.inputs})};
  const size_t matrices = arrays[1].size() / sizes.inputs;
  require(matrices && arrays[1].shape(-1) == sizes.inputs && rows % matrices == 0,
          "The importance does not fit the weights.");
  auto kernel = [=](const Buffers& in, const Buffers& out) {
    Quantizing matrix = sizes;
    matrix.weights = in[0].numbers(), matrix.codes = out[0].as<uint32_t>();
    matrix.scales = out[1].numbers(), matrix.biases = out[2].numbers();
    parallel_for(rows, [&](size_t row) {
      const float* counts = in[1].as<float>() + row / (rows / matrices) * matrix.inputs;
      with_isa([&]<Isa I> { quantize_weights<I>(matrix, row, counts); });
    });
  };
  const Result codes{with_last(weights.shape(), sizes.words()), mx::uint32};
  const Result scales{with_last(weights.shape(), sizes.groups()), weights.dtype()};
  return lazy("Quantize", arrays, {codes, scales, scales}, kernel);
}

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  m.def("quantize", &quantize, "weights"_a, "group"_a, "bits"_a, "importance"_a = nb::none());
});

}  // namespace
}  // namespace edgespec
