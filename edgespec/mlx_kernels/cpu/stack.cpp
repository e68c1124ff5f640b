#include "stack.h"

#include <cmath>
#include <functional>

#include "stack_attention.h"
#include "stack_mlp.h"
#include "stack_recurrent.h"

namespace edgespec {
namespace {

bool writes_cache(const Operation& operation) {
  if (const auto* attention = std::get_if<Attention>(&operation)) return attention->key.outputs;
  return std::holds_alternative<ShortConv>(operation) || std::holds_alternative<GatedDelta>(operation);
}

// The last one that a pass must reach if nothing but the cache is wanted.
const Branch* last_writer(const Stack& stack) {
  const Branch* last = nullptr;
  for (const Layer& layer : stack.layers) {
    for (const Sublayer& sublayer : layer.sublayers) {
      for (const Branch& branch : sublayer.branches) last = writes_cache(branch.operation) ? &branch : last;
    }
  }
  return last;
}

template <Isa I>
class Runner {
 public:
  Runner(const Stack& stack, const Pass& pass) : step_(stack, pass) {}

  void run() {
    std::vector<int> scored;
    for (int row = 0; row < count_; ++row) {
      if (step_.rows[row].scored()) scored.push_back(row);
    }
    if (scored.empty() && pass_.taps.empty() && !pass_.hidden) last_ = last_writer(stack_);
    embed();
    if (stack_.layer_embedding.table.outputs) embed_for_layers(stack_.layer_embedding);
    for (const Layer& layer : stack_.layers) {
      tap(step_.layer);
      for (const Sublayer& sublayer : layer.sublayers) {
        add(sublayer);
        if (step_.only_caching) return;
      }
      finish(layer);
      ++step_.layer;
    }
    tap(step_.layer);
    if (pass_.hidden) std::copy_n(residual_[0], size_t(count_) * hidden_, pass_.hidden);
    parallel_for(count_, [&](int row) { step_.read(residual_[row], stack_.norm, residual_[row]); });
    tap(kFinalTap);
    score(scored);
    if (!stack_.logit_cap) return;
    const size_t width = stack_.head.outputs;
    parallel_for(scored.size(), [&](int row) { soft_cap<I>(pass_.logits + row * width, stack_.logit_cap, width); });
  }

 private:
  static void look_up_token(const Matrix& table, int token, float* out) {
    if (token >= 0 && token < table.outputs) return look_up<I>(table, token, out);
    std::fill_n(out, table.inputs, NAN);
  }

  void embed() {
    parallel_for(count_, [&](int row) {
      const auto& [part, index] = step_.rows[row];
      if (part->hidden) {
        std::copy_n(part->hidden + ptrdiff_t(index) * hidden_, hidden_, residual_[row]);
      } else if (part->embeddings) {
        convert<I>(part->embeddings + ptrdiff_t(index) * hidden_, residual_[row], hidden_);
      } else {
        look_up_token(stack_.embedding, part->tokens[index], residual_[row]);
      }
      if (!part->hidden) scale<I>(residual_[row], stack_.embedding_scale, hidden_);
      Place place;
      for (int axis = 0; axis < kAxes; ++axis) {
        place[axis] = part->places ? part->places[axis * part->rows + index] : step_.rows[row].position();
      }
      for (size_t i = 0; i < stack_.ropes.size(); ++i) stack_.ropes[i].angles(place, step_.angles(i, row));
    });
  }

  // Each layer's own input is half a projection of the embedding, and half a second embedding of the token.
  void embed_for_layers(const LayerEmbedding& embedding) {
    const int all = embedding.projection.outputs, width = all / stack_.layers.size();
    const Table &inputs = step_.table(Use::layer_inputs, all), &own = step_.table(Use::first, all);
    step_.project_in({}, step_.into(inputs, embedding.projection));
    parallel_for(count_, [&](int row) {
      const auto& [part, index] = step_.rows[row];
      scale<I>(inputs[row], 1 / std::sqrt(float(hidden_)), all);
      for (float* x = inputs[row]; x < inputs[row + 1]; x += width) {
        rms_norm<I>(x, embedding.norm, stack_.epsilon, x, width);
      }
      look_up_token(embedding.table, part->embeddings ? 0 : part->tokens[index], own[row]);
      add_scaled<I>(own[row], std::sqrt(float(width)), inputs[row], all);
      scale<I>(inputs[row], std::sqrt(0.5f), all);
    });
  }

  void tap(int index) {
    const ptrdiff_t taps = pass_.taps.size();
    for (int slot = 0; slot < taps; ++slot) {
      for (int row = 0; pass_.taps[slot] == index && row < count_; ++row) {
        convert<I>(residual_[row], pass_.features + (row * taps + slot) * hidden_, hidden_);
      }
    }
  }

  // Every branch reads the residual stream as it was, so only a sole one can add to it directly.
  void add(const Sublayer& sublayer) {
    if (sublayer.branches.size() == 1 && !sublayer.norm_after) return add(sublayer.branches[0], {residual_, true});
    const Table& sum = step_.table(Use::sum, hidden_);
    for (const Branch& branch : sublayer.branches) add(branch, {sum, &branch != &sublayer.branches[0]});
    add_normalized(sum, sublayer.norm_after, {residual_, true});
  }

  void add(const Branch& branch, Sink sink) {
    step_.only_caching |= &branch == last_;
    const Sink own = branch.norm_after ? Sink{step_.table(Use::branch, hidden_), false} : sink;
    std::visit([&](const auto& operation) { apply(step_, operation, branch.norm_before, own); }, branch.operation);
    if (branch.norm_after) add_normalized(own.table, branch.norm_after, sink);
  }

  void add_normalized(const Table& x, Numbers gain, Sink sink) {
    if (step_.only_caching) return;
    parallel_for(count_, [&](int row) {
      if (!sink.accumulate) return step_.read(x[row], gain, sink.table[row]);
      if (gain) step_.read(x[row], gain, x[row]);
      add_scaled<I>(x[row], 1, sink.table[row], hidden_);
    });
  }

  void finish(const Layer& layer) {
    for (int row = 0; row < count_; ++row) {
      if (layer.scale != 1) scale<I>(residual_[row], layer.scale, hidden_);
      if (stack_.control) add_scaled<I>(stack_.control + size_t(step_.layer) * hidden_, 1, residual_[row], hidden_);
    }
  }

  // Rounding the head's input to blocks of int8 would be a fifth of an 8-bit model's whole error. So what the rounding
  // loses goes through an 8-bit head as a second row.
  void score(const std::vector<int>& rows) {
    const Matrix& head = stack_.head;
    const int count = rows.size();
    const Table inputs(2 * count, hidden_);
    for (int row = 0; row < count; ++row) std::copy_n(residual_[rows[row]], hidden_, inputs[row]);
    const Activations x = inputs.first(2 * count, I, {&head});
    if (!x.blocks || head.bits < 8 || head.bias) {
      const Product product{&head, 0, head.outputs, 0, count, pass_.logits};
      return step_.project(inputs.first(count, I, {&head}), [](int) {}, {&product, 1});
    }
    parallel_for(count, [&](int row) {
      quantize_row<I>(x, row);
      for (int i = 0; i < hidden_; ++i) {
        const Block& block = x.blocks[size_t(i / kBlock) * x.rows + row];
        inputs[count + row][i] = inputs[row][i] - block.scale * block.codes[i % kBlock];
      }
      quantize_row<I>(x, count + row);
    });
    const Table outputs(x.rows, head.outputs);
    const Product both{&head, 0, head.outputs, 0, x.rows, outputs[0]};
    multiply<I>(x, {&both, 1});
    parallel_for(count, [&](size_t row) {
      const float *first = outputs[row], *last = outputs[row + 1];
      std::transform(first, last, outputs[count + row], pass_.logits + row * head.outputs, std::plus());
    });
  }

  Step<I> step_;
  const Stack& stack_ = step_.stack;
  const Pass& pass_ = step_.pass;
  const int count_ = step_.count, hidden_ = step_.hidden;
  const Table& residual_ = step_.residual();
  const Branch* last_ = nullptr;
};

template <Isa I, class Recurrent>
void replay_layer(const Recurrent* layer, Tape tape, States states) {
  if (!layer) return;
  const Scratch<float> unread(size_t(tape.rows) * layer->output.inputs);
  advance<I>(*layer, {tape.data + layer->offsets.tape, tape.stride, tape.rows}, states, unread.get());
}

}  // namespace

void run(const Stack& stack, const Pass& pass) {
  with_isa([&]<Isa I> { Runner<I>(stack, pass).run(); });
}

void replay(const Stack& stack, const float* tape, int rows, States states) {
  for (const Layer& layer : stack.layers) {
    for (const Sublayer& sublayer : layer.sublayers) {
      for (const Branch& branch : sublayer.branches) {
        with_isa([&]<Isa I> {
          replay_layer<I>(std::get_if<ShortConv>(&branch.operation), {tape, stack.sizes.tape, rows}, states);
          replay_layer<I>(std::get_if<GatedDelta>(&branch.operation), {tape, stack.sizes.tape, rows}, states);
        });
      }
    }
  }
}

}  // namespace edgespec
