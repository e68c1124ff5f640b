// A model as data. The fields are those of models/runners/fused/layers.py, which says what each means.
// A matrix that a layer lacks has no outputs, and a norm that it lacks is null.
#pragma once

#include <variant>
#include <vector>

#include "attention.h"
#include "delta.h"
#include "matrix.h"
#include "rows.h"

namespace edgespec {

constexpr int kPageBits = 6;
constexpr int kPage = 1 << kPageBits;  // positions in a page
constexpr int kNoRope = -1;

// Attention layers whose keys and values share pages, of [layers][keys, values][key_heads][kPage] rows.
struct LayerPool {
  int layers, key_heads;
  int window;  // 0 for full attention
  RowFormat row;

  size_t page_bytes() const { return size_t(layers) * 2 * key_heads * kPage * row.bytes(); }

  History history(void* const* pages, int slot, bool values, int head) const {
    const ptrdiff_t stride = row.bytes();
    return {pages, kPageBits, (ptrdiff_t(2 * slot + values) * key_heads + head) * kPage * stride, stride, row};
  }
};

struct Attention {
  Matrix query, key, value, output;
  Numbers query_norm, key_norm;
  bool value_norm, gated, sees_ahead;
  float scale;
  int rope;        // an index into the stack's, or kNoRope
  int pool, slot;  // where its keys and values lie
};

struct Convolution {
  int channels, taps;
  const float *weights, *bias;  // [taps][channels], the oldest first; [channels] or null

  size_t tail_size() const { return size_t(taps - 1) * channels; }
};

// Where a recurrent layer's numbers begin in a sequence's state, and in a row of its tape.
struct Offsets {
  size_t state, tape;
};

// Its state is the convolution's last inputs. Its tape is the convolution's input.
struct ShortConv {
  Matrix input, output;
  Convolution convolution;
  Offsets offsets;

  size_t state_size() const { return convolution.tail_size(); }
  int tape_width() const { return convolution.channels; }
};

// Its state also has a matrix for each value head, and its tape each head's strength and decay.
struct GatedDelta {
  Matrix input, gate, strength, decay, output;
  Convolution convolution;
  int key_heads, key_width, value_heads, value_width;
  const float *decay_rate, *decay_bias;  // [value_heads]
  Numbers norm;
  Offsets offsets;

  size_t head_size() const { return size_t(key_width) * round_up(value_width, kDeltaSlice); }
  size_t state_size() const { return convolution.tail_size() + value_heads * head_size(); }
  int tape_width() const { return convolution.channels + 2 * value_heads; }
};

enum class Activation { silu, gelu };

struct Mlp {
  Matrix gate, up, down, share;
  Activation activation;
};

struct Experts {
  Matrix router, gate, up, down;  // the last three are stacks, of one matrix for each of the router's outputs
  Activation activation;
  int chosen;
  bool renormalize;
  Numbers router_norm;
  const float* scales;  // [experts], or null
};

struct LayerInput {
  Matrix gate, output;
};

using Operation = std::variant<Attention, ShortConv, GatedDelta, Mlp, Experts, LayerInput>;

struct Branch {
  Numbers norm_before;
  Operation operation;
  Numbers norm_after;
};

struct Sublayer {
  std::vector<Branch> branches;
  Numbers norm_after;
};

struct Layer {
  std::vector<Sublayer> sublayers;
  float scale = 1;
};

struct LayerEmbedding {
  Matrix table, projection;
  Numbers norm;
};

struct Stack {
  Matrix embedding, head;
  std::vector<Layer> layers;
  Numbers norm;
  float epsilon;
  float embedding_scale = 1, logit_cap = 0;
  LayerEmbedding layer_embedding = {};
  const float* control = nullptr;  // [layers][hidden], added to each layer's output, or null
  std::vector<Rope> ropes;
  std::vector<LayerPool> pools;
  Offsets sizes = {};  // of a sequence's whole state, and of a row of its tape

  Offsets reserve(size_t state, size_t tape) {
    const Offsets start = sizes;
    sizes = {start.state + state, start.tape + tape};
    return start;
  }
};

}  // namespace edgespec
