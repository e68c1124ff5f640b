// Runs small models of awkward shapes on every instruction set of the machine, without MLX or Python. Each must agree
// with the portable kernels, and with itself row by row. Every buffer has its exact size, for AddressSanitizer's sake.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <list>
#include <numeric>
#include <random>

#include "dense.h"
#include "encoder.h"
#include "quantize.h"
#include "stack.h"

using namespace edgespec;

namespace {

constexpr int kRows = 70, kVocabulary = 45;
constexpr int kMxfp4 = 0;  // among formats that are named by their bits

struct Case {
  int hidden, inner, heads, key_heads, width, bits, group;
  Format format;
  float tolerance;  // of the error's norm over the logits'. int8 activations can round either way.
  int cache_bits = 0;
};

class Model {
 public:
  explicit Model(const Case& c) : case_(c) {
    const Format format = c.format == Format::f32 ? Format::f32 : Format::f16;
    stack_.pools = {{1, c.key_heads, 0, {c.width, format, c.cache_bits}}, {1, c.key_heads, 9, {c.width, format}}};
    stack_.ropes = {{c.width / 2, c.bits == 4, floats(c.width / 2), 1}};
    stack_.layers = {{{sublayer(attention(0)), sublayer(mlp(Activation::silu))}},
                     {{sublayer(gated_delta()), sublayer(short_conv())}},
                     {{sublayer(attention(1)), sublayer(mlp(Activation::gelu), gain(c.hidden))}, 0.9f}};
    if (c.hidden % kPanel == 0) stack_.layers[1].sublayers.push_back(sublayer(experts()));
    stack_.embedding = stack_.head = matrix(kVocabulary, c.hidden);
    if (c.group != 32) stack_.head.bias = {};
    stack_.norm = gain(c.hidden), stack_.epsilon = 1e-5f, stack_.logit_cap = 5;
    for (int32_t& token : tokens_) token = engine_() % kVocabulary;
  }

  // The first pass has `rows` rows, and each has one more than the last. Replaying them must give the same state.
  std::vector<float> logits(int rows) {
    std::vector<float> logits(kRows * kVocabulary), state(stack_.sizes.state), after(state), replayed(state);
    std::vector<std::vector<void*>> pages;
    for (const LayerPool& pool : stack_.pools)
      pages.push_back({allocate(pool.page_bytes()), allocate(pool.page_bytes())});
    for (int row = 0; row < kRows; row += rows++) {
      rows = std::min(rows, kRows - row);
      const Numbers features{allocate(rows * 2 * case_.hidden * size_of(case_.format)), case_.format};
      std::vector<float> tape(rows * stack_.sizes.tape);
      const Part part{tokens_ + row, rows, rows, row, pages, {state.data(), after.data()}, tape.data()};
      run(stack_, {{part}, {1, kFinalTap}, &logits[row * kVocabulary], features});
      replay(stack_, tape.data(), rows, {state.data(), replayed.data()});
      if (replayed != after) logits[0] = NAN;
      state = after;
    }
    return logits;
  }

 private:
  void* allocate(size_t bytes) { return memory_.emplace_back(bytes).data(); }
  Numbers numbers(size_t count, Format format) { return {allocate(count * size_of(format)), format}; }
  uint32_t* words(size_t count) { return static_cast<uint32_t*>(allocate(4 * count)); }
  Numbers gain(int count) { return random(count, 1, 0.2f, case_.format); }

  const float* floats(int count, float mean = 0) {
    return static_cast<float*>(random(count, mean, 0.5f, Format::f32).data);
  }

  Sublayer sublayer(const Operation& operation, Numbers after = {}) {
    return {{{gain(case_.hidden), operation, {}}}, after};
  }

  Attention attention(int pool) {
    const int hidden = case_.hidden, width = case_.width, queries = case_.heads * width, keys = case_.key_heads * width;
    const bool gated = pool == 1;
    return {matrix(gated ? 2 * queries : queries, hidden),
            matrix(keys, hidden),
            matrix(keys, hidden),
            matrix(hidden, queries),
            gain(width),
            gain(width),
            gated,
            gated,
            false,
            1 / std::sqrt(float(width)),
            0,
            pool,
            0};
  }

  Mlp mlp(Activation activation) {
    const int hidden = case_.hidden, inner = case_.inner;
    return {matrix(inner, hidden), matrix(inner, hidden), matrix(hidden, inner), matrix(1, hidden), activation};
  }

  // All are chosen, since the sets may round a near-tie either way.
  Experts experts() {
    const int hidden = case_.hidden, inner = case_.inner;
    return {matrix(3, hidden),         matrix(3 * inner, hidden), matrix(3 * inner, hidden),
            matrix(3 * hidden, inner), Activation::silu,          3};
  }

  ShortConv short_conv() {
    const int hidden = case_.hidden;
    ShortConv layer{
        matrix(3 * hidden, hidden), matrix(hidden, hidden), {hidden, 3, floats(3 * hidden), floats(hidden)}};
    layer.offsets = stack_.reserve(layer.state_size(), layer.tape_width());
    return layer;
  }

  // The bias keeps queries and keys alike. Their product near zero would let the norm magnify any rounding.
  GatedDelta gated_delta() {
    const int hidden = case_.hidden, heads = case_.heads, width = case_.width;
    const int channels = 2 * case_.key_heads * 5 + heads * width;
    GatedDelta layer{matrix(channels, hidden),
                     matrix(heads * width, hidden),
                     matrix(heads, hidden),
                     matrix(heads, hidden),
                     matrix(hidden, heads * width),
                     {channels, 4, floats(4 * channels), floats(channels, 3)},
                     case_.key_heads,
                     5,
                     heads,
                     width,
                     floats(heads, 2),
                     floats(heads),
                     gain(width)};
    layer.offsets = stack_.reserve(layer.state_size(), layer.tape_width());
    return layer;
  }

  Numbers random(int count, float mean, float deviation, Format format) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution(mean, deviation)(engine_);
    const Numbers result = numbers(count, format);
    with_isa([&]<Isa I> { convert<I>(values.data(), result, count); });
    return result;
  }

  Matrix matrix(int outputs, int inputs) {
    const Format format = case_.format;
    const Numbers weights = random(outputs * inputs, 0, 1 / std::sqrt(inputs), format);
    Matrix m{outputs, inputs, case_.bits, case_.group, weights, nullptr, random(outputs, 0, 0.1f, format)};
    if (!m.bits) return m;
    const int groups = outputs * inputs / m.group;
    const Unpacked plain{words(outputs * inputs * m.bits / 32), numbers(groups, format), numbers(groups, format)};
    const Quantizing job{inputs, m.group, m.bits, weights, plain.scales, plain.biases, plain.codes};
    const std::vector<float> importance(inputs, 1);
    for (int row = 0; row < outputs; ++row) {
      with_isa([&]<Isa I> { quantize_weights<I>(job, row, importance.data()); });
    }
    m.codes = words(m.bits * m.plane_size());
    m.weights = numbers(m.panels() * (inputs / m.group) * 2 * kPanel, format);
    pack(plain, m);
    return m;
  }

  const Case case_;
  std::mt19937 engine_{1};
  std::list<std::vector<char>> memory_;
  Stack stack_;
  int32_t tokens_[kRows];
};

// A layer of a vision tower, with more rows and columns than one task takes.
std::vector<float> tower_layer() {
  constexpr int kPatches = 29, kInputs = 389, kHeads = 2, kWidth = 67, kOutputs = kHeads * kWidth;
  std::mt19937 engine{1};
  auto random = [&](int count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution(0.f, 0.2f)(engine);
    return values;
  };
  const auto x = random(kPatches * kInputs), weights = random(kOutputs * kInputs), bias = random(kOutputs);
  std::vector<float> heads(kPatches * kOutputs), out(heads.size());
  std::vector<uint16_t> halves(weights.size());
  const Numbers narrow{halves.data(), Format::bf16};
  with_isa([&]<Isa I> {
    convert<I>(weights.data(), narrow, weights.size());
    multiply_densely<I>({kPatches, kInputs, kOutputs, x.data(), narrow, bias.data(), heads.data()});
    attend_densely<I>({kPatches, kHeads, kHeads, kWidth, 0.1f, heads.data(), heads.data(), heads.data(), out.data()});
    layer_norm<I>(out.data(), bias.data(), bias.data(), 1e-6f, out.data(), kOutputs);
    gelu<I>(out.data(), out.data(), out.size());
    exact_gelu<I>(out.data(), out.data(), out.size());
  });
  return out;
}

float distance(const std::vector<float>& values, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < values.size(); ++i)
    error += std::pow(values[i] - expected[i], 2), size += std::pow(expected[i], 2);
  return std::sqrt(error / size);
}

// Random codes of one format times seven rows, and looked up, against the format's definition in MLX's layout.
bool multiplies_rightly(int bits, bool mxfp4) {
  constexpr int kOutputs = 35, kInputs = 96, kGroups = kOutputs * kInputs / kBlock, kCount = 7;
  constexpr float kFp4[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  std::mt19937 engine{1};
  std::vector<uint32_t> words(kGroups * bits);
  std::vector<uint8_t> exponents(kGroups);
  std::vector<float> scales(kGroups), biases(kGroups), weights(kOutputs * kInputs);
  std::ranges::generate(words, std::ref(engine));
  for (int i = 0; i < kGroups; ++i) exponents[i] = 125 + i % 4, scales[i] = 1 + i % 3, biases[i] = -(i % 50);
  for (int i = 0; i < kOutputs * kInputs; ++i) {
    int code = 0;
    for (int bit = 0, at = i * bits; bit < bits; ++bit, ++at) code |= (words[at / 32] >> at % 32 & 1) << bit;
    const int group = i / kBlock;
    weights[i] = mxfp4 ? std::ldexp(kFp4[code], exponents[group] - 127) : code * scales[group] + biases[group];
  }

  Matrix matrix{kOutputs, kInputs, bits, kBlock};
  std::vector<uint32_t> codes(bits * matrix.plane_size());
  std::vector<uint8_t> factors(matrix.panels() * matrix.groups() * kPanel * (mxfp4 ? 1 : 2 * sizeof(float)));
  matrix.codes = codes.data(), matrix.weights = {factors.data(), Format::f32};
  if (mxfp4) matrix.exponents = factors.data();
  pack({words.data(), scales.data(), biases.data(), exponents.data()}, matrix);

  // Whole numbers lose nothing as int8 with a 127 in each block, nor in the lanes of runs.h if the others are small.
  const Table inputs(kCount, kInputs);
  for (int i = 0; i < kCount * kInputs; ++i) {
    const int place = i % kRun, small = int(engine() % 31) - 15, any = int(engine() % 255) - 127;
    const int for_runs = place == 0 || place == 2 ? 127 : place < 4 ? -std::abs(small) : small;
    inputs[0][i] = current_isa() == Isa::avx2 ? for_runs : i % kBlock ? any : 127;
  }
  std::vector<float> looked_up(weights.size()), products(kCount * kOutputs), expected;
  with_isa([&]<Isa I> {
    for (int row = 0; row < kOutputs; ++row) look_up<I>(matrix, row, &looked_up[row * kInputs]);
    const Activations x = inputs.first(kCount, I, {&matrix});
    for (int row = 0; row < kCount; ++row) quantize_row<I>(x, row);
    const Product product{&matrix, 0, kOutputs, 0, kCount, products.data()};
    multiply<I>(x, {&product, 1});
  });
  for (int i = 0; i < kCount * kOutputs; ++i) {
    const float* row = inputs[i / kOutputs];
    expected.push_back(std::inner_product(row, row + kInputs, &weights[i % kOutputs * kInputs], 0.0));
  }
  return looked_up == weights && distance(products, expected) < 1e-4f;
}

}  // namespace

// With any argument it runs only the first model.
int main(int arguments, char**) {
  const Case cases[] = {
      {37, 51, 3, 1, 7, 0, 0, Format::f32, 1e-5f},     {33, 17, 2, 2, 70, 0, 0, Format::f16, 2e-3f},
      {50, 3, 4, 2, 18, 0, 0, Format::bf16, 2e-3f},    {96, 32, 4, 1, 8, 8, 32, Format::bf16, 6e-2f},
      {64, 128, 16, 2, 4, 4, 64, Format::f16, 6e-2f},  {128, 128, 1, 1, 128, 8, 128, Format::f32, 6e-2f, 8},
      {35, 20, 2, 1, 96, 0, 0, Format::f32, 6e-2f, 4},
  };
  std::vector<std::vector<float>> portable;  // the first set's logits, for each case
  for (const std::string& isa : supported_isas()) {
    use_isa(isa);
    for (int format : {2, 3, 4, 5, 6, 8, kMxfp4}) {
      if (!multiplies_rightly(format == kMxfp4 ? 4 : format, format == kMxfp4)) {
        std::printf("%s fails with format %d\n", isa.c_str(), format);
        return 1;
      }
    }
    for (size_t index = 0; index < (arguments > 1 ? 1 : std::size(cases)); ++index) {
      const Case& c = cases[index];
      Model model(c);
      const auto together = model.logits(kRows);
      if (isa == "portable") portable.push_back(together);
      const float error = distance(together, portable[index]);
      if (!(error < c.tolerance) || together != model.logits(1)) {
        std::printf("%s fails at hidden size %d, with a relative error of %g\n", isa.c_str(), c.hidden, error);
        return 1;
      }
    }
    const auto layer = tower_layer();
    use_isa("portable");
    if (!(distance(layer, tower_layer()) < 1e-3f)) {
      std::printf("%s fails in a tower's layer\n", isa.c_str());
      return 1;
    }
    std::printf("%s agrees\n", isa.c_str());
  }
}
