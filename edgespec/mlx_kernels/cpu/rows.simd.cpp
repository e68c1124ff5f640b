#include "rows.h"

#include "simd.h"

namespace edgespec {

template <>
void convert<kIsa>(Numbers from, Numbers to, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

template <>
void rms_norm<kIsa>(Numbers x, Numbers gain, float epsilon, Numbers out, int count) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(x + i, count - i);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / std::sqrt(reduce(squares, plus) / count + epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(x + i, count - i) * scale;
    store(out + i, gain ? values * load(gain + i, count - i) : values, count - i);
  }
}

template <>
void layer_norm<kIsa>(Numbers x, Numbers gain, Numbers bias, float epsilon, Numbers out, int count) {
  Floats sums{}, squares{};
  for (int i = 0; i < count; i += kLanes) sums += load(x + i, count - i);
  const Floats mean = splat(reduce(sums, plus) / count);
  for (int i = 0; i < count; i += kLanes) {
    const Floats centred = load(x + i, count - i) - load({&mean, Format::f32}, count - i);  // zero past the end
    squares = fma(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(reduce(squares, plus) / count + epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = (load(x + i, count - i) - mean) * scale;
    store(out + i, fma(values, load(gain + i, count - i), load(bias + i, count - i)), count - i);
  }
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
template <>
void gelu<kIsa>(Numbers x, Numbers out, int count) {
  constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;  // the first is 2 √(2 / π)
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(x + i, count - i);
    store(out + i, values / (1 + exp(-values * fma(values * values, splat(kCubic), splat(kLinear)))), count - i);
  }
}

template <>
void swiglu<kIsa>(Numbers gate, Numbers up, Numbers out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats gates = load(gate + i, count - i);
    store(out + i, gates / (1 + exp(-gates)) * load(up + i, count - i), count - i);
  }
}

template <>
void sigmoid_gate<kIsa>(const float* gate, float* x, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(x + i, load(x + i, count - i) / (1 + exp(-load(gate + i, count - i))), count - i);
  }
}

template <>
void soft_cap<kIsa>(float* x, float cap, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(x + i, cap - 2 * cap / (1 + exp(load(x + i, count - i) * (2 / cap))), count - i);
  }
}

template <>
void scale<kIsa>(float* x, float factor, int count) {
  for (int i = 0; i < count; i += kLanes) store(x + i, load(x + i, count - i) * factor, count - i);
}

template <>
void product<kIsa>(const float* a, const float* b, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) store(out + i, load(a + i, count - i) * load(b + i, count - i), count - i);
}

template <>
void add_scaled<kIsa>(const float* x, float factor, float* sum, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(sum + i, fma(load(x + i, count - i), splat(factor), load(sum + i, count - i)), count - i);
  }
}

template <>
void multiply_add<kIsa>(const float* a, const float* b, float* sum, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(sum + i, fma(load(a + i, count - i), load(b + i, count - i), load(sum + i, count - i)), count - i);
  }
}

template <>
void rotate<kIsa>(const Rope& rope, const float* angles, float* x) {
  const int pairs = rope.pairs;
  auto turn = [&](int i, float& a, float& b) {
    const float first = a, second = b, cosine = angles[i], sine = angles[pairs + i];
    a = first * cosine - second * sine, b = first * sine + second * cosine;
  };
  if (rope.interleaved) {
    for (int i = 0; i < pairs; ++i) turn(i, x[2 * i], x[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, x[i], x[pairs + i]);
  }
}

}  // namespace edgespec
