// Operations on one row. The output may be the input.
#pragma once

#include <array>
#include <cmath>

#include "formats.h"
#include "isa.h"

namespace edgespec {

template <Isa>
void convert(Numbers from, Numbers to, int count);

// `gain` may be null.
template <Isa>
void rms_norm(Numbers x, Numbers gain, float epsilon, Numbers out, int count);

template <Isa>
void layer_norm(Numbers x, Numbers gain, Numbers bias, float epsilon, Numbers out, int count);

// GELU, in its approximation by tanh.
template <Isa>
void gelu(Numbers x, Numbers out, int count);

// silu(gate) * up
template <Isa>
void swiglu(Numbers gate, Numbers up, Numbers out, int count);

// x *= sigmoid(gate)
template <Isa>
void sigmoid_gate(const float* gate, float* x, int count);

// x = cap * tanh(x / cap)
template <Isa>
void soft_cap(float* x, float cap, int count);

template <Isa>
void scale(float* x, float factor, int count);

template <Isa>
void product(const float* a, const float* b, float* out, int count);

// sum += x * factor
template <Isa>
void add_scaled(const float* x, float factor, float* sum, int count);

// sum += a * b
template <Isa>
void multiply_add(const float* a, const float* b, float* sum, int count);

constexpr int kAxes = 3;  // time, height and width. They differ only in pictures, and only for some models.
using Place = std::array<int, kAxes>;

struct Rope {
  int pairs;
  bool interleaved;          // whether a pair is two neighbours, and not one from each half
  const float* frequencies;  // [pairs], in radians per position
  float gain;
  const int* axes = nullptr;  // [pairs], the one that each follows; or null if all follow time

  // Fills [cosines, sines][pairs].
  void angles(const Place& place, float* out) const {
    for (int i = 0; i < pairs; ++i) {
      const float angle = place[axes ? axes[i] : 0] * frequencies[i];
      out[i] = gain * std::cos(angle), out[pairs + i] = gain * std::sin(angle);
    }
  }
};

template <Isa>
void rotate(const Rope& rope, const float* angles, float* x);

}  // namespace edgespec
