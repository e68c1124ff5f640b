#include "extension.h"

#include <mlx/backend/cpu/encoder.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <algorithm>

#include "isa.h"
#include "threads.h"

namespace edgespec {
namespace {

Buffers buffers_of(const std::vector<mx::array>& arrays) {
  Buffers buffers;
  buffers.reserve(arrays.size());
  for (const auto& array : arrays) {
    buffers.push_back({array.size() ? const_cast<char*>(array.data<char>()) : nullptr, array.strides(), array.dtype()});
  }
  return buffers;
}

// MLX's allocator does not align to a cache line, and a vector that straddles two costs double.
void allocate(mx::array& array) {
  constexpr size_t kLine = 64;
  auto memory = mx::allocator::malloc(array.nbytes() + kLine);
  const size_t skipped = -uintptr_t(memory.buffer().raw_ptr()) % kLine;
  const auto longest = std::ranges::max_element(array.shape());
  const bool flat = array.size() <= 1 || array.size() == size_t(*longest);
  array.set_data(std::move(memory), array.size(), array.strides(), {true, true, flat}, skipped);
}

class KernelPrimitive : public mx::Primitive {
 public:
  KernelPrimitive(mx::Stream stream, const char* name, Kernel kernel)
      : Primitive(stream), name_(name), kernel_(std::make_shared<Kernel>(std::move(kernel))) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    for (auto& output : outputs) allocate(output);
    mx::cpu::get_command_encoder(stream()).dispatch(
        [kernel = kernel_, in = buffers_of(inputs), out = buffers_of(outputs)] { (*kernel)(in, out); });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("The native kernels run on the CPU only.");
  }

  const char* name() const override { return name_; }

 private:
  const char* name_;
  std::shared_ptr<Kernel> kernel_;
};

auto& binders() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

}  // namespace

std::vector<mx::array> lazy(const char* name, std::vector<mx::array> inputs, const std::vector<Result>& results,
                            Kernel kernel, Layout layout) {
  const auto stream = mx::default_stream(mx::Device::cpu);
  for (auto& input : inputs) {
    const bool known_dense = input.status() != mx::array::Status::unscheduled && input.flags().row_contiguous;
    if (layout == Layout::dense && !known_dense) input = mx::contiguous(input, false, stream);
  }
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const auto& result : results) shapes.push_back(result.shape), dtypes.push_back(result.dtype);
  auto primitive = std::make_shared<KernelPrimitive>(stream, name, std::move(kernel));
  return mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Bindings::Bindings(void (*bind)(nb::module_&)) { binders().push_back(bind); }

NB_MODULE(_edgespec_cpu, m) {
  nb::module_::import_("mlx.core");  // which registers the array type
  m.attr("mlx_version") = EDGESPEC_MLX_VERSION;
  m.def("thread_count", &thread_count);
  m.def("supported_isas", &supported_isas);
  m.def("use_isa", &use_isa);
  for (auto bind : binders()) bind(m);
}

}  // namespace edgespec
