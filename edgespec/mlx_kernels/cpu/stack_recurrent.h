// The recurrent layers of the fused step. Each has an `advance` that needs only its tape, which `replay` calls too.
#pragma once

#include <cmath>

#include "stack_step.h"

namespace edgespec {

// Some rows of one sequence's input to one layer.
struct Tape {
  const float* data;
  size_t stride;
  int rows;

  const float* operator[](int row) const { return data + row * stride; }
};

// Fills [rows][channels], and moves the tail on.
template <Isa I>
void convolve(const Convolution& convolution, Tape tape, States tails, float* out) {
  const int channels = convolution.channels, kept = convolution.taps - 1;
  auto input = [&](int row) { return row < 0 ? tails.before + size_t(kept + row) * channels : tape[row]; };
  parallel_for(tape.rows, [&](int row) {
    float* sums = out + size_t(row) * channels;
    convolution.bias ? std::copy_n(convolution.bias, channels, sums) : std::fill_n(sums, channels, 0.f);
    for (int tap = 0; tap <= kept; ++tap) {
      multiply_add<I>(convolution.weights + size_t(tap) * channels, input(row - kept + tap), sums, channels);
    }
  });
  for (int i = 0; i < kept; ++i) std::copy_n(input(tape.rows - kept + i), channels, tails.after + size_t(i) * channels);
}

inline States from(States states, size_t offset) { return {states.before + offset, states.after + offset}; }

// `out` is [rows][the inputs of the layer's output matrix].
template <Isa I>
void advance(const ShortConv& layer, Tape tape, States states, float* out) {
  convolve<I>(layer.convolution, tape, from(states, layer.offsets.state), out);
}

template <Isa I>
void advance(const GatedDelta& layer, Tape tape, States states, float* out) {
  constexpr float kLengthEpsilon = 1e-6f;
  const int channels = layer.convolution.channels, width = layer.key_width, heads = layer.value_heads;
  const Scratch<float> convolved(size_t(tape.rows) * channels);  // each row has the queries, keys and values
  const Scratch<DeltaGates> gates(size_t(heads) * tape.rows);
  convolve<I>(layer.convolution, tape, from(states, layer.offsets.state), convolved.get());
  parallel_for(tape.rows, [&](int row) {
    float* x = convolved.get() + size_t(row) * channels;
    sigmoid_gate<I>(x, x, channels);
    for (int head = 0; head < 2 * layer.key_heads; ++head) {  // keys of length 1, and queries of 1 / √width
      float* vector = x + head * width;
      rms_norm<I>(vector, {}, kLengthEpsilon / width, vector, width);
      scale<I>(vector, head < layer.key_heads ? 1.f / width : 1 / std::sqrt(float(width)), width);
    }
    const float *strengths = tape[row] + channels, *decays = strengths + heads;
    for (int head = 0; head < heads; ++head) {
      const float time = decays[head] + layer.decay_bias[head];
      const float softplus = std::max(time, 0.f) + std::log1p(std::exp(-std::abs(time)));
      gates.get()[head * tape.rows + row] = {std::exp(-layer.decay_rate[head] * softplus),
                                             1 / (1 + std::exp(-strengths[head]))};
    }
  });
  const States matrices = from(states, layer.offsets.state + layer.convolution.tail_size());
  const float *queries = convolved.get(), *keys = queries + layer.key_heads * width;
  const float* values = keys + layer.key_heads * width;
  parallel_for(heads, [&](int head) {
    const int key_at = head / (heads / layer.key_heads) * width, value_at = head * layer.value_width;
    const auto [before, after] = from(matrices, head * layer.head_size());
    delta_rule<I>({tape.rows, width, layer.value_width, queries + key_at, keys + key_at, values + value_at, channels,
                   gates.get() + head * tape.rows, before, after, out + value_at, layer.output.inputs});
  });
}

template <Isa I, class Recurrent>
void advance_parts(const Step<I>& step, const Recurrent& layer, const Table& taped, const Table& out) {
  int first = 0;
  for (const Part& part : step.pass.parts) {
    const Tape tape{taped[first], size_t(taped.width()), part.rows};
    advance<I>(layer, tape, part.states, out[first]);
    for (int row = 0; part.tape && row < part.rows; ++row) {
      std::copy_n(tape[row], taped.width(), part.tape + row * step.stack.sizes.tape + layer.offsets.tape);
    }
    first += part.rows;
  }
}

// The input matrix gives a gate for the convolution's input, a gate for its output, and that input.
template <Isa I>
void apply(Step<I>& step, const ShortConv& layer, Numbers norm, Sink sink) {
  const int width = layer.convolution.channels;
  const Table &inputs = step.table(Use::first, 3 * width), &taped = step.table(Use::taped, width);
  const Table& mixed = step.table(Use::mixed, width);
  step.project_in(norm, step.into(inputs, layer.input));
  parallel_for(step.count, [&](int row) { product<I>(inputs[row], inputs[row] + 2 * width, taped[row], width); });
  advance_parts(step, layer, taped, mixed);
  if (step.only_caching) return;
  step.project_out(
      mixed, [&](int row) { product<I>(inputs[row] + width, mixed[row], mixed[row], width); }, layer.output, sink);
}

template <Isa I>
void apply(Step<I>& step, const GatedDelta& layer, Numbers norm, Sink sink) {
  const int channels = layer.convolution.channels, heads = layer.value_heads, width = layer.value_width;
  const Table &inputs = step.table(Use::first, channels), &gates = step.table(Use::second, heads * width);
  const Table &strengths = step.table(Use::third, heads), &decays = step.table(Use::fourth, heads);
  const Table &taped = step.table(Use::taped, layer.tape_width()), &mixed = step.table(Use::mixed, heads * width);
  step.project_in(norm, step.into(inputs, layer.input), step.into(gates, layer.gate),
                  step.into(strengths, layer.strength), step.into(decays, layer.decay));
  parallel_for(step.count, [&](int row) {
    float* next = std::copy_n(inputs[row], channels, taped[row]);
    std::copy_n(decays[row], heads, std::copy_n(strengths[row], heads, next));
  });
  advance_parts(step, layer, taped, mixed);
  if (step.only_caching) return;
  auto norm_and_gate = [&](int row) {
    for (float* head = mixed[row]; head < mixed[row + 1]; head += width) {
      rms_norm<I>(head, layer.norm, step.stack.epsilon, head, width);
    }
    swiglu<I>(gates[row], mixed[row], mixed[row], mixed.width());
  };
  step.project_out(mixed, norm_and_gate, layer.output, sink);
}

}  // namespace edgespec
