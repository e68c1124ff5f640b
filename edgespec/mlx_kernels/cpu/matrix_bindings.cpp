// Packing and multiplying, as operations on MLX arrays.
#include <mlx/ops.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "rows.h"
#include "scratch.h"
#include "threads.h"
#include "weights.h"

namespace edgespec {
namespace {

// Of the packed scales and biases, or of MXFP4's exponents.
mx::Shape factors_shape(const Matrix& matrix, bool mxfp4) {
  require(!mxfp4 || (matrix.bits == 4 && matrix.group == kBlock), "MXFP4 has 4 bits in groups of 32.");
  return {matrix.panels(), matrix.groups(), mxfp4 ? 1 : 2, kPanel};
}

Unpacked unpacked(const Buffers& buffers) {
  if (buffers.size() == 2) return {buffers[0].as<uint32_t>(), {}, {}, buffers[1].as<uint8_t>()};
  return {buffers[0].as<uint32_t>(), buffers[1].numbers(), buffers[2].numbers()};
}

// Discards the content. Weights are read faster from huge pages, and Linux gives those only to untouched memory.
void use_huge_pages(void* data, size_t size) {
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHuge - 1) & -kHuge, end = (uintptr_t(data) + size) & -kHuge;
  if (begin < end && madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE) == 0) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  }
}

// MXFP4 has no biases, and its scales are exponents.
std::vector<mx::array> pack_arrays(const mx::array& codes, const mx::array& scales,
                                   const std::optional<mx::array>& biases, int group, int bits) {
  require(codes.ndim() == 2 && scales.ndim() == 2 && codes.size() && codes.dtype() == mx::uint32,
          "The codes must be a matrix of uint32.");
  const Matrix shape{codes.shape(0), scales.shape(1) * group, bits, group};
  require_scheme(shape.inputs, bits, group);
  const bool mxfp4 = scales.dtype() == mx::uint8 && !biases;
  const bool affine =
      is_float(scales) && biases && biases->dtype() == scales.dtype() && biases->shape() == scales.shape();
  require((mxfp4 || affine) && scales.shape(0) == shape.outputs && codes.shape(1) == shape.blocks() * bits,
          "The codes, scales and biases do not fit each other.");
  const Result packed_scales{factors_shape(shape, mxfp4), scales.dtype()};
  const Result packed_codes{{bits, int(shape.plane_size())}, mx::uint32};
  std::vector<mx::array> inputs{codes, scales};
  if (biases) inputs.push_back(*biases);
  return lazy("Pack", inputs, {packed_scales, packed_codes}, [=](auto& in, auto& out) {
    Matrix matrix = shape;
    matrix.weights = out[0].numbers(), matrix.codes = static_cast<uint32_t*>(out[1].data);
    if (mxfp4) matrix.exponents = static_cast<uint8_t*>(out[0].data);
    use_huge_pages(matrix.codes, bits * matrix.plane_size() * sizeof(uint32_t));
    pack(unpacked(in), matrix);
  });
}

std::vector<mx::array> unpack_arrays(const Weights& weights) {
  const Matrix& shape = weights.shape;
  require(shape.bits, "Only quantized weights are packed.");
  const Result codes{{shape.outputs, shape.blocks() * shape.bits}, mx::uint32};
  const Result scales{{shape.outputs, shape.groups()}, weights.arrays[0].dtype()};
  std::vector<Result> results{codes, scales};
  if (!weights.mxfp4()) results.push_back(scales);
  return lazy("Unpack", weights.arrays, results,
              [bind = weights.binder()](auto& in, auto& out) { unpack(bind(in.data()), unpacked(out)); });
}

mx::array embed(const Weights& weights, const mx::array& ids) {
  auto inputs = weights.arrays;
  inputs.push_back(mx::astype(ids, mx::int32));
  mx::Shape shape = ids.shape();
  shape.push_back(weights.shape.inputs);
  auto kernel = [bind = weights.binder(), count = ids.size()](const Buffers& in, const Buffers& out) {
    const Matrix matrix = bind(in.data());
    parallel_for(count, [&](ptrdiff_t i) {
      const int given = in.back().as<int32_t>()[i], id = given < 0 ? given + matrix.outputs : given;
      std::vector<float> row(matrix.inputs, NAN);
      with_isa([&]<Isa I> {
        if (id >= 0 && id < matrix.outputs) look_up<I>(matrix, id, row.data());
        convert<I>(row.data(), out[0].numbers() + i * matrix.inputs, matrix.inputs);
      });
    });
  };
  return lazy("Embed", inputs, {{shape, weights.dtype()}}, kernel)[0];
}

// The matrix is a stack of experts with `outputs` each. Row i of x goes through experts[i], or else the first.
template <Isa I>
void multiply_rows(const Matrix& matrix, int outputs, int rows, Numbers x, const uint32_t* experts, Numbers out) {
  auto expert_of = [&](int row) {
    return experts ? std::min<uint32_t>(experts[row], matrix.outputs / outputs - 1) : 0;
  };
  std::vector<ptrdiff_t> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int row) { return std::pair(expert_of(row), row); });

  const Table inputs(rows, matrix.inputs);
  const Scratch<float> results(size_t(rows) * outputs);
  const Activations sorted = inputs.first(rows, I, {&matrix});
  parallel_for(rows, [&](int row) {
    convert<I>(x + order[row] * matrix.inputs, sorted.row(row), matrix.inputs);
    quantize_row<I>(sorted, row);
  });
  std::vector<Product> products;
  for (int row = 0; row < rows; ++row) {
    const int first_output = expert_of(order[row]) * outputs;
    if (products.empty() || products.back().first_output != first_output) {
      products.push_back({&matrix, first_output, outputs, row, 0, results.get() + size_t(row) * outputs});
    }
    ++products.back().rows;
  }
  multiply<I>(sorted, products);
  parallel_for(rows,
               [&](size_t row) { convert<I>(results.get() + row * outputs, out + order[row] * outputs, outputs); });
}

mx::array matmul(const Weights& weights, const mx::array& x, const std::optional<mx::array>& experts, int count) {
  const Matrix& shape = weights.shape;
  require(x.ndim() >= 1 && is_float(x) && x.shape(-1) == shape.inputs, "The input does not fit the weight matrix.");
  require(count == 1 || (count > 1 && shape.outputs % (count * kPanel) == 0), "An expert must be whole panels.");
  const int rows = x.size() / shape.inputs, outputs = shape.outputs / count;
  require(!experts || experts->size() == size_t(rows), "Each row needs one expert.");
  auto inputs = weights.arrays;
  if (experts) inputs.push_back(mx::astype(*experts, mx::uint32));
  inputs.push_back(x);
  auto kernel = [=, bind = weights.binder(), routed = experts.has_value()](const Buffers& in, const Buffers& out) {
    const uint32_t* chosen = routed ? in[in.size() - 2].as<uint32_t>() : nullptr;
    with_isa([&]<Isa I> {
      multiply_rows<I>(bind(in.data()), outputs, rows, in.back().numbers(), chosen, out[0].numbers());
    });
  };
  const mx::Dtype dtype = weights.mxfp4() ? x.dtype() : mx::promote_types(x.dtype(), weights.dtype());
  return lazy("Matmul", inputs, {{with_last(x.shape(), outputs), dtype}}, kernel)[0];
}

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  m.attr("PANEL") = kPanel;
  m.def("pack", &pack_arrays, "codes"_a, "scales"_a, "biases"_a.none(), "group"_a, "bits"_a);
  nb::class_<Weights>(m, "Weights")
      .def(nb::init<mx::array, std::optional<mx::array>, std::optional<mx::array>, int, int>(), "weights"_a,
           "codes"_a = nb::none(), "bias"_a = nb::none(), "outputs"_a = 0, "group"_a = 0)
      .def_prop_ro("inputs", [](const Weights& self) { return self.shape.inputs; })
      .def("unpack", &unpack_arrays)
      .def("embed", &embed, "ids"_a)
      .def("matmul", &matmul, "x"_a, "experts"_a = nb::none(), "count"_a = 1);
});

}  // namespace

void require_scheme(int inputs, int bits, int group) {
  require(bits >= 2 && bits <= 8 && bits != 7, "The native kernels take 2, 3, 4, 5, 6 or 8 bits.");
  require(group == 32 || group == 64 || group == 128, "The native kernels take groups of 32, 64 or 128.");
  require(inputs > 0 && inputs % group == 0, "A row must be a whole number of groups.");
}

Weights::Weights(mx::array weights, std::optional<mx::array> codes, std::optional<mx::array> bias, int outputs,
                 int group)
    : arrays{weights}, biased(bias) {
  require((is_float(weights) || (codes && mxfp4())) && weights.size() && weights.ndim() == (codes ? 4 : 2),
          "The weights must be a float matrix.");
  if (codes) {
    shape = {outputs, weights.shape(1) * group, codes->shape(0), group};
    require_scheme(shape.inputs, shape.bits, group);
    require(weights.shape() == factors_shape(shape, mxfp4()) && codes->dtype() == mx::uint32 &&
                codes->size() == shape.bits * shape.plane_size(),
            "The packed weights do not have the sizes given.");
    arrays.push_back(*codes);
  } else {
    shape = {weights.shape(0), weights.shape(1)};
  }
  if (bias) {
    require(is_float(*bias) && bias->size() == size_t(shape.outputs), "The bias does not fit the weight matrix.");
    arrays.push_back(*bias);
  }
}

}  // namespace edgespec
