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
void swiglu<kIsa>(Numbers gate, Numbers up, Numbers out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats gates = load(gate + i, count - i);
    store(out + i, gates / (1 + exp(-gates)) * load(up + i, count - i), count - i);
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
