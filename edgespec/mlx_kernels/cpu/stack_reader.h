// Building a `Stack` from the Python objects that describe it. Every size is checked here, and trusted afterwards.
#pragma once

#include <mlx/ops.h>
#include <mlx/transforms.h>

#include <optional>

#include "stack.h"
#include "weights.h"

namespace edgespec {

// Weights are too many to be inputs of every step, so they are evaluated once and their memory is kept.
class HeldStack : public Stack {
 public:
  HeldStack(nb::handle model, const std::optional<mx::array>& directions, int kv_bits)
      : dtype(get<Weights>(model, "embedding").dtype()),
        hidden_(get<Weights>(model, "embedding").shape.inputs),
        kv_bits_(kv_bits) {
    require(kv_bits == 0 || kv_bits == 4 || kv_bits == 8, "A cache has 4 or 8 bits.");
    const int depth = get<nb::list>(model, "layers").size();
    require(depth > 0, "The model has no layers.");
    embedding = matrix(model, "embedding", kAny, hidden_), head = matrix(model, "head", kAny, hidden_);
    norm = gain(model, "norm", hidden_), epsilon = get<float>(model, "epsilon");
    embedding_scale = get<float>(model, "embedding_scale"), logit_cap = get<float>(model, "logit_cap");
    if (const nb::object own = model.attr("layer_embedding"); !own.is_none()) {
      const Matrix projection = matrix(own, "projection", kAny, hidden_);
      require(projection.outputs % depth == 0, "The layers' inputs do not fit the model.");
      layer_input_width_ = projection.outputs / depth;
      layer_embedding = {matrix(own, "table", kAny, projection.outputs), projection,
                         gain(own, "norm", layer_input_width_)};
    }
    for (nb::handle layer : model.attr("layers")) layers.push_back(read_layer(layer));
    control = floats(directions, size_t(depth) * hidden_);
  }

  // The one that a layer begins with.
  const Attention& attention_of(size_t layer) const {
    require(layer < layers.size(), "The model has no such layer.");
    const auto* attention = std::get_if<Attention>(&layers[layer].sublayers.at(0).branches.at(0).operation);
    require(attention, "The layer has no attention.");
    return *attention;
  }

  const mx::Dtype dtype;

 private:
  static constexpr int kAny = -1;

  template <class T>
  static T get(nb::handle object, const char* name) {
    return nb::cast<T>(object.attr(name));
  }

  Buffer hold(mx::array array) {
    mx::eval(array);
    if (!array.flags().row_contiguous) mx::eval(array = mx::contiguous(array));  // which would copy any view
    memory_.push_back(array.data_shared_ptr());
    return {array.data<char>(), array.strides(), array.dtype()};
  }

  Numbers gain(nb::handle object, const char* name, int width) {
    const auto array = get<std::optional<mx::array>>(object, name);
    require(!array || (is_float(*array) && array->size() == size_t(width)), "A norm does not fit the model.");
    return array ? hold(*array).numbers() : Numbers{};
  }

  const float* floats(const std::optional<mx::array>& array, size_t count) {
    require(!array || array->size() == count, "An array does not fit the model.");
    return array ? hold(mx::astype(*array, mx::float32)).as<float>() : nullptr;
  }

  const float* floats(nb::handle object, const char* name, size_t count) {
    return floats(get<std::optional<mx::array>>(object, name), count);
  }

  Matrix matrix(nb::handle object, const char* name, int outputs, int inputs) {
    if (object.attr(name).is_none()) return {};
    const auto weights = get<Weights>(object, name);
    require((outputs == kAny || weights.shape.outputs == outputs) && (inputs == kAny || weights.shape.inputs == inputs),
            "A matrix does not fit the model.");
    Buffers buffers;
    for (const auto& array : weights.arrays) buffers.push_back(hold(array));
    return weights.binder()(buffers.data());
  }

  Layer read_layer(nb::handle given) {
    Layer layer{{}, get<float>(given, "scale")};
    for (nb::handle sublayer : given.attr("sublayers")) {
      std::vector<Branch> branches;
      for (nb::handle branch : sublayer.attr("branches")) {
        branches.push_back({gain(branch, "norm_before", hidden_), read_operation(branch.attr("operation")),
                            gain(branch, "norm_after", hidden_)});
      }
      layer.sublayers.push_back({branches, gain(sublayer, "norm_after", hidden_)});
    }
    return layer;
  }

  Operation read_operation(nb::handle given) {
    const auto kind = get<std::string>(given.type(), "__name__");
    if (kind == "Attention") return read_attention(given);
    if (kind == "ShortConv") return read_short_conv(given);
    if (kind == "GatedDelta") return read_gated_delta(given);
    if (kind == "Mlp") return read_mlp(given);
    if (kind == "Experts") return read_experts(given);
    require(kind == "LayerInput" && layer_input_width_, "The fused step has no such operation.");
    return LayerInput{matrix(given, "gate", layer_input_width_, hidden_),
                      matrix(given, "output", hidden_, layer_input_width_)};
  }

  Attention read_attention(nb::handle given) {
    const int width = get<int>(given, "width");
    require(width > 0, "The heads have no width.");
    Attention layer;
    layer.value_norm = get<bool>(given, "value_norm"), layer.gated = get<bool>(given, "gated");
    layer.sees_ahead = get<bool>(given, "sees_ahead"), layer.scale = get<float>(given, "scale");
    layer.output = matrix(given, "output", hidden_, kAny);
    layer.query = matrix(given, "query", layer.output.inputs * (layer.gated ? 2 : 1), hidden_);
    layer.key = matrix(given, "key", kAny, hidden_), layer.value = matrix(given, "value", layer.key.outputs, hidden_);
    layer.query_norm = gain(given, "query_norm", width), layer.key_norm = gain(given, "key_norm", width);
    layer.rope = given.attr("rope").is_none() ? kNoRope : read_rope(given.attr("rope"), width);
    if (layer.key.outputs) {
      require(layer.key.outputs % width == 0, "The heads do not fit each other.");
      layer.pool = pool_for(layer.key.outputs / width, width, get<int>(given, "window"));
      layer.slot = pools[layer.pool].layers++;
    } else {
      const Attention& source = attention_of(get<size_t>(given, "source"));
      layer.pool = source.pool, layer.slot = source.slot;
    }
    const LayerPool& pool = pools[layer.pool];
    require(pool.row.width == width && layer.output.inputs % (pool.key_heads * width) == 0,
            "The heads do not fit each other.");
    return layer;
  }

  int pool_for(int key_heads, int width, int window) {
    const RowFormat row{width, dtype == mx::float32 ? Format::f32 : Format::f16, window ? 0 : kv_bits_};
    const auto misfit = "its heads are " + std::to_string(width) + " wide, which is not a multiple of 32";
    require(!row.bits || width % kCodeGroup == 0, misfit.c_str());
    for (size_t i = 0; i < pools.size(); ++i) {
      if (pools[i].key_heads == key_heads && pools[i].window == window && pools[i].row == row) return i;
    }
    pools.push_back({0, key_heads, window, row});
    return pools.size() - 1;
  }

  // Layers that turn alike share one table of angles.
  int read_rope(nb::handle given, int width) {
    const auto frequencies = get<mx::array>(given, "frequencies");
    const auto axes = get<std::optional<mx::array>>(given, "axes");
    const int pairs = frequencies.size();
    require(2 * pairs <= width && (!axes || axes->size() == size_t(pairs)), "RoPE does not fit the model.");
    const Rope rope{pairs, get<bool>(given, "interleaved"), floats(frequencies, pairs), get<float>(given, "gain"),
                    axes ? hold(mx::astype(*axes, mx::int32)).as<int>() : nullptr};
    const std::span all_axes(rope.axes, axes ? pairs : 0);
    require(std::ranges::all_of(all_axes, [](unsigned axis) { return axis < kAxes; }), "RoPE has no such axis.");
    for (size_t i = 0; i < ropes.size(); ++i) {
      const Rope& other = ropes[i];
      if (other.pairs == pairs && other.interleaved == rope.interleaved && other.gain == rope.gain &&
          std::equal(rope.frequencies, rope.frequencies + pairs, other.frequencies) &&
          std::ranges::equal(all_axes, std::span(other.axes, other.axes ? pairs : 0))) {
        return i;
      }
    }
    ropes.push_back(rope);
    return ropes.size() - 1;
  }

  Convolution read_convolution(nb::handle given, int channels) {
    const auto weights = get<mx::array>(given, "weights");
    require(weights.ndim() == 2 && weights.size() && weights.shape(1) == channels, "A convolution does not fit.");
    return {channels, weights.shape(0), floats(weights, weights.size()), floats(given, "bias", channels)};
  }

  ShortConv read_short_conv(nb::handle given) {
    ShortConv layer{matrix(given, "input", 3 * hidden_, hidden_), matrix(given, "output", hidden_, hidden_),
                    read_convolution(given.attr("convolution"), hidden_)};
    layer.offsets = reserve(layer.state_size(), layer.tape_width());
    return layer;
  }

  GatedDelta read_gated_delta(nb::handle given) {
    GatedDelta layer;
    layer.key_heads = get<int>(given, "key_heads"), layer.key_width = get<int>(given, "key_width");
    layer.value_heads = get<int>(given, "value_heads"), layer.value_width = get<int>(given, "value_width");
    const int heads = layer.value_heads, values = heads * layer.value_width;
    const int channels = 2 * layer.key_heads * layer.key_width + values;
    require(layer.key_heads > 0 && heads % layer.key_heads == 0, "The heads do not fit each other.");
    layer.input = matrix(given, "input", channels, hidden_), layer.gate = matrix(given, "gate", values, hidden_);
    layer.strength = matrix(given, "strength", heads, hidden_), layer.decay = matrix(given, "decay", heads, hidden_);
    layer.output = matrix(given, "output", hidden_, values), layer.norm = gain(given, "norm", layer.value_width);
    layer.convolution = read_convolution(given.attr("convolution"), channels);
    layer.decay_rate = floats(given, "decay_rate", heads), layer.decay_bias = floats(given, "decay_bias", heads);
    layer.offsets = reserve(layer.state_size(), layer.tape_width());
    return layer;
  }

  static Activation read_activation(nb::handle given) {
    return get<std::string>(given, "activation") == "gelu" ? Activation::gelu : Activation::silu;
  }

  Mlp read_mlp(nb::handle given) {
    const Matrix gate = matrix(given, "gate", kAny, hidden_);
    return {gate, matrix(given, "up", gate.outputs, hidden_), matrix(given, "down", hidden_, gate.outputs),
            matrix(given, "share", 1, hidden_), read_activation(given)};
  }

  Experts read_experts(nb::handle given) {
    Experts layer;
    layer.router = matrix(given, "router", kAny, hidden_);
    const int count = layer.router.outputs;
    layer.down = matrix(given, "down", count * hidden_, kAny);
    layer.gate = matrix(given, "gate", count * layer.down.inputs, hidden_);
    layer.up = matrix(given, "up", count * layer.down.inputs, hidden_);
    layer.activation = read_activation(given), layer.chosen = get<int>(given, "chosen");
    layer.renormalize = get<bool>(given, "renormalize"), layer.router_norm = gain(given, "router_norm", hidden_);
    layer.scales = floats(given, "scales", count);
    require(hidden_ % kPanel == 0 && layer.down.inputs % kPanel == 0, "An expert must be whole panels.");
    require(layer.chosen > 0 && layer.chosen <= count, "The model has fewer experts than it chooses.");
    return layer;
  }

  const int hidden_, kv_bits_;
  int layer_input_width_ = 0;
  std::vector<std::shared_ptr<mx::array::Data>> memory_;
};

}  // namespace edgespec
