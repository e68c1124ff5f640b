// An attention layer of the fused step.
#pragma once

#include "stack_step.h"

namespace edgespec {

// Normalizes and turns the queries and keys, and stores the keys and values.
template <Isa I>
void place_heads(const Step<I>& step, const Attention& layer, int row, float* queries, float* keys, float* values) {
  const LayerPool& pool = step.stack.pools[layer.pool];
  const int width = pool.row.width;
  auto place = [&](float* head, Numbers gain) {
    if (gain) rms_norm<I>(head, gain, step.stack.epsilon, head, width);
    if (layer.rope != kNoRope) rotate<I>(step.stack.ropes[layer.rope], step.angles(layer.rope, row), head);
  };
  for (int at = 0; at < layer.query.outputs; at += layer.gated ? 2 * width : width) {
    place(queries + at, layer.query_norm);
  }
  if (!layer.value.outputs) std::copy_n(keys, layer.key.outputs, values);
  void* const* pages = step.rows[row].part->pages[layer.pool].data();
  const int position = step.rows[row].position();
  for (int head = 0; head * width < layer.key.outputs; ++head) {
    float *key = keys + head * width, *value = values + head * width;
    place(key, layer.key_norm);
    if (layer.value_norm) rms_norm<I>(value, {}, step.stack.epsilon, value, width);
    write_row<I>(key, pool.row, pool.history(pages, layer.slot, false, head).at(position));
    write_row<I>(value, pool.row, pool.history(pages, layer.slot, true, head).at(position));
  }
}

template <Isa I>
void attend_to_pages(const Step<I>& step, const Attention& layer, const Table& vectors, const Table& results) {
  const LayerPool& pool = step.stack.pools[layer.pool];
  const int width = pool.row.width, stride = layer.gated ? 2 * width : width;
  const int sharing = results.width() / width / pool.key_heads;
  std::vector<Query> queries;
  std::vector<Head> heads;
  queries.reserve(size_t(step.count) * pool.key_heads * sharing);
  for (int head = 0; head < pool.key_heads; ++head) {
    int row = 0;
    for (const Part& part : step.pass.parts) {
      for (const int last = row + part.rows; row < last; ++row) {
        const int position = step.rows[row].position();
        const int begin = pool.window ? std::max(0, position + 1 - pool.window) : 0;
        const int end = layer.sees_ahead && part.embeddings ? part.position + part.rows : position + 1;
        for (int i = head * sharing; i < (head + 1) * sharing; ++i) {
          queries.push_back({vectors[row] + i * stride, results[row] + i * width, begin, end});
        }
      }
      void* const* pages = part.pages[layer.pool].data();
      heads.push_back({pool.history(pages, layer.slot, false, head), pool.history(pages, layer.slot, true, head),
                       std::span(queries).last(part.rows * sharing)});
    }
  }
  attend<I>(heads, layer.scale);
}

template <Isa I>
void apply(Step<I>& step, const Attention& layer, Numbers norm, Sink sink) {
  const Table& queries = step.table(Use::first, layer.query.outputs);
  const Table &keys = step.table(Use::second, layer.key.outputs), &values = step.table(Use::third, layer.key.outputs);
  step.project_in(norm, step.into(queries, layer.query), step.into(keys, layer.key), step.into(values, layer.value));
  parallel_for(step.count, [&](int row) { place_heads(step, layer, row, queries[row], keys[row], values[row]); });
  if (step.only_caching) return;

  const Table& results = step.table(Use::mixed, layer.output.inputs);
  attend_to_pages(step, layer, queries, results);
  const int width = step.stack.pools[layer.pool].row.width;
  auto open_gates = [&](int row) {
    for (int at = 0; layer.gated && at < results.width(); at += width) {
      sigmoid_gate<I>(queries[row] + 2 * at + width, results[row] + at, width);
    }
  };
  step.project_out(results, open_gates, layer.output, sink);
}

}  // namespace edgespec
