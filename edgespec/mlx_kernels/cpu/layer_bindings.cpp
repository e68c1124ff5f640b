// Norms, activations, RoPE and attention, as operations on MLX arrays.
#include <mlx/ops.h>

#include <algorithm>

#include "attention.h"
#include "extension.h"
#include "rows.h"
#include "threads.h"

namespace edgespec {
namespace {

constexpr int kGrain = 4096;  // numbers that are worth a task

template <class Body>
void for_each_row(size_t rows, int width, const Body& body) {
  const size_t together = ceil_div(kGrain, std::max(width, 1));
  parallel_for((rows + together - 1) / together, [&](size_t task) {
    for (size_t row = task * together; row < std::min(rows, (task + 1) * together); ++row) {
      with_isa([&]<Isa I> { body.template operator()<I>(row); });
    }
  });
}

size_t rows_in(const mx::array& x) {
  require(x.ndim() >= 1 && x.shape(-1) > 0 && is_float(x), "The input must be rows of floats.");
  return x.size() / x.shape(-1);
}

mx::array rms_norm_op(const mx::array& x, const std::optional<mx::array>& gain, float epsilon) {
  const size_t rows = rows_in(x);
  const int width = x.shape(-1);
  require(!gain || (is_float(*gain) && gain->shape() == mx::Shape{width}), "The gain does not fit the input.");
  const Result result{x.shape(), gain ? mx::promote_types(x.dtype(), gain->dtype()) : x.dtype()};
  return lazy("RmsNorm", gain ? std::vector{x, *gain} : std::vector{x}, {result}, [=](auto& in, auto& out) {
    const Numbers gains = in.size() > 1 ? in[1].numbers() : Numbers{};
    for_each_row(rows, width, [&]<Isa I>(size_t row) {
      rms_norm<I>(in[0].numbers() + row * width, gains, epsilon, out[0].numbers() + row * width, width);
    });
  })[0];
}

mx::array layer_norm_op(const mx::array& x, const mx::array& gain, const mx::array& bias, float epsilon) {
  const size_t rows = rows_in(x);
  const int width = x.shape(-1);
  for (const auto& part : {gain, bias})
    require(is_float(part) && part.shape() == mx::Shape{width}, "The gain or the bias does not fit the input.");
  const Result result{x.shape(), mx::promote_types(x.dtype(), gain.dtype())};
  return lazy("LayerNorm", {x, gain, bias}, {result}, [=](auto& in, auto& out) {
    for_each_row(rows, width, [&]<Isa I>(size_t row) {
      layer_norm<I>(in[0].numbers() + row * width, in[1].numbers(), in[2].numbers(), epsilon,
                    out[0].numbers() + row * width, width);
    });
  })[0];
}

mx::array gelu_op(const mx::array& x) {
  const size_t rows = rows_in(x);
  const int width = x.shape(-1);
  return lazy("Gelu", {x}, {{x.shape(), x.dtype()}}, [=](auto& in, auto& out) {
    for_each_row(rows, width, [&]<Isa I>(size_t row) {
      gelu<I>(in[0].numbers() + row * width, out[0].numbers() + row * width, width);
    });
  })[0];
}

mx::array swiglu_op(const mx::array& gate, const mx::array& up) {
  const size_t rows = rows_in(gate);
  const int width = gate.shape(-1);
  require(is_float(up) && up.shape() == gate.shape(), "The gate does not fit the input.");
  return lazy("Swiglu", {gate, up}, {{gate.shape(), mx::promote_types(gate.dtype(), up.dtype())}},
              [=](auto& in, auto& out) {
                for_each_row(rows, width, [&]<Isa I>(size_t row) {
                  swiglu<I>(in[0].numbers() + row * width, in[1].numbers() + row * width,
                            out[0].numbers() + row * width, width);
                });
              })[0];
}

// x is [batch, ..., length, width], and there is one offset, or one for each of the batch.
mx::array rope_op(const mx::array& x, const mx::array& frequencies, bool interleaved, const mx::array& offsets) {
  require(x.ndim() >= 3 && rows_in(x) > 0, "RoPE needs a batch of rows.");
  const int batch = x.shape(0), length = x.shape(-2), width = x.shape(-1), pairs = frequencies.size();
  const int heads = rows_in(x) / batch / length, offset_stride = offsets.size() > 1;
  require(frequencies.dtype() == mx::float32 && 2 * pairs <= width, "The frequencies do not fit the input.");
  require(offsets.size() == 1 || offsets.size() == size_t(batch), "The offsets do not fit the batch.");
  auto kernel = [=](const Buffers& in, const Buffers& out) {
    const Rope rope{pairs, interleaved, in[1].as<float>(), 1};
    for_each_row(batch * length, heads * width, [&]<Isa I>(size_t index) {
      const size_t sequence = index / length, row = index % length;
      std::vector<float> scratch(width + 2 * pairs);
      float *values = scratch.data(), *angles = values + width;
      rope.angles({in[2].as<int32_t>()[sequence * offset_stride] + int(row)}, angles);
      for (int head = 0; head < heads; ++head) {
        const size_t at = ((sequence * heads + head) * length + row) * width;
        convert<I>(in[0].numbers() + at, values, width);
        rotate<I>(rope, angles, values);
        convert<I>(values, out[0].numbers() + at, width);
      }
    });
  };
  return lazy("Rope", {x, frequencies, mx::astype(offsets, mx::int32)}, {{x.shape(), x.dtype()}}, kernel)[0];
}

// The format of rows of codes.
RowFormat coded_format(const mx::array& codes, int bits) {
  require(bits == 4 || bits == 8, "A cache has 4 or 8 bits.");
  const int group = RowFormat::group_bytes(bits);
  require(codes.dtype() == mx::uint8 && codes.ndim() && codes.size() && codes.shape(-1) % group == 0,
          "The codes do not fit their bits.");
  return {codes.shape(-1) / group * kCodeGroup, Format::f32, bits};
}

mx::array encode_op(const mx::array& x, int bits) {
  const size_t rows = rows_in(x);
  const RowFormat format{x.shape(-1), Format::f32, bits};
  require((bits == 4 || bits == 8) && format.width % kCodeGroup == 0, "These rows cannot be quantized.");
  mx::Shape shape = x.shape();
  shape.back() = format.bytes();
  return lazy("Encode", {x}, {{shape, mx::uint8}}, [=](const Buffers& in, const Buffers& out) {
    for_each_row(rows, format.width, [&]<Isa I>(size_t row) {
      write_row<I>(in[0].numbers() + row * format.width, format, out[0].as<char>() + row * format.bytes());
    });
  })[0];
}

mx::array decode_op(const mx::array& codes, int bits, mx::Dtype dtype) {
  const RowFormat format = coded_format(codes, bits);
  require(dtype == mx::float32 || dtype == mx::float16 || dtype == mx::bfloat16, "Codes stand for floats.");
  const size_t rows = codes.size() / format.bytes();
  mx::Shape shape = codes.shape();
  shape.back() = format.width;
  return lazy("Decode", {codes}, {{shape, dtype}}, [=](const Buffers& in, const Buffers& out) {
    for_each_row(rows, format.width, [&]<Isa I>(size_t row) {
      read_row<I>(in[0].as<char>() + row * format.bytes(), format, out[0].numbers() + row * format.width);
    });
  })[0];
}

// Keys or values, [batch, heads, length, row]. A slice of a cache is read where it lies.
class Histories {
 public:
  Histories(const Buffer& buffer, const mx::Shape& shape, RowFormat row)
      : data_(buffer.data), strides_(buffer.strides), size_(buffer.dtype.size()), row_(row) {
    const int width = shape[3];
    if (strides_[3] == 1 || width == 1) return;
    for (int b = 0; b < shape[0]; ++b) {
      for (int h = 0; h < shape[1]; ++h) {
        for (int64_t i = 0; i < int64_t(shape[2]) * width; ++i) {
          const char* from = of(b, h).at(i / width) + i % width * strides_[3] * size_;
          copy_.insert(copy_.end(), from, from + size_);
        }
      }
    }
    data_ = copy_.data();
    strides_ = {int64_t(shape[1]) * shape[2] * width, int64_t(shape[2]) * width, width, 1};
  }

  History of(int sequence, int head) const {
    return {&data_, 30, (sequence * strides_[0] + head * strides_[1]) * size_, strides_[2] * size_, row_};
  }

 private:
  void* data_;
  mx::Strides strides_;
  int64_t size_;  // of an element
  RowFormat row_;
  std::vector<char> copy_;
};

// Narrows a query to the run of keys that its row of the mask lets through.
void apply_mask(Query& query, const bool* mask) {
  while (query.begin < query.end && !mask[query.begin]) ++query.begin;
  while (query.begin < query.end && !mask[query.end - 1]) --query.end;
  if (std::find(mask + query.begin, mask + query.end, false) != mask + query.end) query.mask = mask;
}

// Arrays are [batch, heads, length, width]. A mask is [1 or batch, 1 or heads, 1 or queries, keys]. With `bits`, the
// keys and values are what `encode` gave.
mx::array attention_op(const mx::array& q, const mx::array& k, const mx::array& v, float scale, bool causal,
                       const std::optional<mx::array>& mask, int bits) {
  for (const auto& x : {q, k, v}) require(x.ndim() == 4 && x.size(), "Attention needs 4 axes.");
  require(is_float(q) && (bits || (is_float(k) && is_float(v))), "Attention needs floats.");
  auto row_of = [&](const mx::array& x) {
    return bits ? coded_format(x, bits) : RowFormat{x.shape(3), format_of(x.dtype())};
  };
  const RowFormat key_row = row_of(k), value_row = row_of(v);
  const int batch = q.shape(0), heads = q.shape(1), length = q.shape(2), key_heads = k.shape(1), keys = k.shape(2);
  const int width = q.shape(3), value_width = value_row.width, sharing = heads / key_heads;
  require(heads % key_heads == 0 && k.shape(0) == batch && key_row.width == width &&
              v.shape() == mx::Shape{batch, key_heads, keys, v.shape(3)} && scale > 0,
          "The queries, keys and values do not fit each other.");
  std::vector inputs{mx::contiguous(q), k, v};
  if (mask) {
    require(mask->dtype() == mx::bool_ && mask->ndim() && mask->shape(-1) == keys, "The mask does not fit the keys.");
    inputs.push_back(mx::broadcast_to(mx::contiguous(*mask), {batch, heads, length, keys}));
  }
  auto kernel = [=, key_shape = k.shape(), value_shape = v.shape()](const Buffers& in, const Buffers& out) {
    const Histories all_keys(in[1], key_shape, key_row), all_values(in[2], value_shape, value_row);
    std::vector<Query> queries;
    std::vector<Head> groups;
    queries.reserve(size_t(batch) * heads * length);
    for (int b = 0; b < batch; ++b) {
      for (int group = 0; group < key_heads; ++group) {
        for (int i = 0; i < length * sharing; ++i) {
          const int row = i / sharing, head = group * sharing + i % sharing;
          const size_t index = (size_t(b) * heads + head) * length + row;
          const int end = causal ? std::max(0, keys - length + row + 1) : keys;
          queries.push_back({in[0].numbers() + index * width, out[0].numbers() + index * value_width, 0, end});
          if (in.size() > 3) {
            const auto& strides = in[3].strides;
            apply_mask(queries.back(), in[3].as<bool>() + b * strides[0] + head * strides[1] + row * strides[2]);
          }
        }
        groups.push_back({all_keys.of(b, group), all_values.of(b, group), std::span(queries).last(length * sharing)});
      }
    }
    with_isa([&]<Isa I> { attend<I>(groups, scale); });
  };
  const auto dtype = bits ? q.dtype() : mx::promote_types(q.dtype(), mx::promote_types(k.dtype(), v.dtype()));
  return lazy("Attention", inputs, {{{batch, heads, length, value_width}, dtype}}, kernel, Layout::strided)[0];
}

const Bindings bindings([](nb::module_& m) {
  using namespace nb::literals;
  m.def(
      "covers", [](const mx::array& x) { return is_float(x) && x.size() && !x.is_tracer(); },
      "Whether the kernels take this array: floats, and not inside a function that MLX is transforming.");
  m.def("rms_norm", &rms_norm_op, "x"_a, "gain"_a.none(), "epsilon"_a);
  m.def("layer_norm", &layer_norm_op, "x"_a, "gain"_a, "bias"_a, "epsilon"_a);
  m.def("gelu", &gelu_op, "x"_a);
  m.def("swiglu", &swiglu_op, "gate"_a, "up"_a);
  m.def("rope", &rope_op, "x"_a, "frequencies"_a, "interleaved"_a, "offsets"_a);
  m.def("attention", &attention_op, "q"_a, "k"_a, "v"_a, "scale"_a, "causal"_a, "mask"_a.none(), "bits"_a = 0);
  m.def("encode", &encode_op, "x"_a, "bits"_a);
  m.def("decode", &decode_op, "codes"_a, "bits"_a, "dtype"_a);
});

}  // namespace
}  // namespace edgespec
