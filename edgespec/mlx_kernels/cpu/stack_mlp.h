// The feed-forward layers of the fused step.
#pragma once

#include <cmath>
#include <numeric>

#include "stack_step.h"

namespace edgespec {

// The gates are replaced by the result.
template <Isa I>
void activate(Activation activation, float* gates, const float* ups, int count) {
  if (activation == Activation::silu) return swiglu<I>(gates, ups, gates, count);
  gelu<I>(gates, gates, count);
  product<I>(gates, ups, gates, count);
}

template <Isa I>
void apply(Step<I>& step, const Mlp& layer, Numbers norm, Sink sink) {
  const int width = layer.gate.outputs;
  const Table &gates = step.table(Use::first, width), &ups = step.table(Use::second, width);
  const Table& shares = step.table(Use::third, layer.share.outputs);
  step.project_in(norm, step.into(gates, layer.gate), step.into(ups, layer.up), step.into(shares, layer.share));
  auto fill = [&](int row) {
    activate<I>(layer.activation, gates[row], ups[row], width);
    if (layer.share.outputs) scale<I>(gates[row], 1 / (1 + std::exp(-*shares[row])), width);
  };
  step.project_out(gates, fill, layer.down, sink);
}

template <Isa I>
void apply(Step<I>& step, const LayerInput& layer, Numbers norm, Sink sink) {
  const int width = layer.gate.outputs;
  const Table& gates = step.table(Use::first, width);
  const Table& inputs = step.table(Use::layer_inputs, step.stack.layer_embedding.projection.outputs);
  step.project_in(norm, step.into(gates, layer.gate));
  auto fill = [&](int row) { activate<I>(Activation::gelu, gates[row], inputs[row] + step.layer * width, width); };
  step.project_out(gates, fill, layer.output, sink);
}

// One row's visit to one expert.
struct Visit {
  int expert, row;
  float weight;
};

// Fills a row's visits, the likeliest expert first. Scores that are NaN give weights that are NaN.
inline void route(const Experts& layer, float* scores, int row, Visit* visits) {
  float* const end = scores + layer.router.outputs;
  const float peak = *std::max_element(scores, end);
  std::transform(scores, end, scores, [&](float score) { return std::exp(score - peak); });
  const float all = std::accumulate(scores, end, 0.f);
  float chosen = 0;
  for (Visit& visit : std::span(visits, layer.chosen)) {
    float* best = std::max_element(scores, end);
    visit = {int(best - scores), row, *best};
    chosen += *best, *best = -1;
  }
  for (Visit& visit : std::span(visits, layer.chosen)) {
    visit.weight *= (layer.scales ? layer.scales[visit.expert] : 1) / (layer.renormalize ? chosen : all);
  }
}

// The visits are sorted by expert, so that each expert's weights are read once for all its rows.
template <Isa I>
void apply(Step<I>& step, const Experts& layer, Numbers norm, Sink sink) {
  const int hidden = step.hidden, width = layer.down.inputs, count = step.count * layer.chosen;
  const Table& scores = step.table(Use::third, layer.router.outputs);
  step.project_in(layer.router_norm ? layer.router_norm : norm, step.into(scores, layer.router));
  std::vector<Visit> visits(count);
  parallel_for(step.count, [&](int row) { route(layer, scores[row], row, &visits[row * layer.chosen]); });
  std::vector<int> order(count), places(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) { return std::pair(visits[i].expert, i); });
  for (int place = 0; place < count; ++place) places[order[place]] = place;

  std::vector<Product> products;
  auto add_products = [&](const Matrix& stack, const Table& out) {
    for (int place = 0; place < count; ++place) {
      const int expert = visits[order[place]].expert;
      if (!place || expert != visits[order[place - 1]].expert) {
        products.push_back({&stack, expert * out.width(), out.width(), place, 0, out[place]});
      }
      ++products.back().rows;
    }
  };
  const Table &residual = step.residual(), &x = step.table(Use::mixed, hidden, count);
  const Table &gates = step.table(Use::first, width, count), &ups = step.table(Use::second, width, count);
  add_products(layer.gate, gates), add_products(layer.up, ups);
  step.project(
      x.first(count, I, {&layer.gate, &layer.up}),
      [&](int place) { step.read(residual[visits[order[place]].row], norm, x[place]); }, products);
  products.clear();
  add_products(layer.down, x);
  step.project(
      gates.first(count, I, {&layer.down}),
      [&](int place) { activate<I>(layer.activation, gates[place], ups[place], width); }, products);

  parallel_for(step.count, [&](int row) {
    if (!sink.accumulate) std::fill_n(sink.table[row], hidden, 0.f);
    for (int i = row * layer.chosen; i < (row + 1) * layer.chosen; ++i) {
      add_scaled<I>(x[places[i]], visits[i].weight, sink.table[row], hidden);
    }
  });
}

}  // namespace edgespec
