// Weight matrices, and multiplying rows of activations by them.
//
// A row's result never depends on the rows beside it or on the threads: each sum runs in one fixed order.
#pragma once

#include <cstdint>
#include <span>

#include "codes.h"
#include "formats.h"
#include "isa.h"
#include "scratch.h"

namespace edgespec {

constexpr int kPanel = 32;  // outputs that are computed together
constexpr int kBlock = 32;  // inputs that share one int8 scale
constexpr int kChunk = 64;  // rows whose inputs stay in the second-level cache together

using Sums = float[kPanel];  // of one row

// Float weights are row-major, as MLX holds them. Quantized weights, `code * scale + bias`, are packed:
//   codes    [bits planes][panel][block][kPanel] words. One block of one output fills `bits` words, one in each plane.
//            So a vector lane is an output, and a thread reads several streams, which memory serves faster than one.
//   weights  [panel][group][scale, bias][kPanel]
// MXFP4 has 4-bit codes that are small floats, and in place of `weights` a power of two for each block:
//   exponents  [panel][block][kPanel]
struct Matrix {
  int outputs, inputs;
  int bits, group;  // both 0 for float weights
  Numbers weights;
  uint32_t* codes;
  Numbers bias;        // [outputs], added to the product, or null
  uint8_t* exponents;  // null unless the weights are MXFP4

  int panels() const { return ceil_div(outputs, kPanel); }
  int blocks() const { return inputs / kBlock; }
  int groups() const { return inputs / group; }
  // In words. The padding puts the planes in different sets of the cache.
  size_t plane_size() const { return (size_t(panels()) * blocks() * kPanel + 1023) / 1024 * 1024 + 96; }
  uint32_t* codes_at(int panel, int block) const { return codes + (size_t(panel) * blocks() + block) * kPanel; }
};

// A quantized matrix as MLX holds it: row-major, with exponents or else scales and biases.
struct Unpacked {
  uint32_t* codes;
  Numbers scales, biases;
  uint8_t* exponents;
};

void pack(const Unpacked& from, const Matrix& to);
void unpack(const Matrix& from, const Unpacked& to);

// One row of the matrix, as an embedding.
template <Isa>
void look_up(const Matrix& matrix, int row, float* out);

struct Block {
  int8_t codes[kBlock];
  float scale, sum;
};

constexpr int kRun = kBlock / 2;

// Of every four inputs, two are summed in one 16-bit lane and two in another. See runs.h.
struct Run {
  int8_t codes[kRun];
  int16_t offsets[2], multipliers[2];  // for each lane
};

// What AVX2 reads in place of a Block. An input is `code * multiplier * scale`.
struct alignas(64) RunBlock {
  Run runs[2];
  float scale;    // the same in the whole row
  float sums[2];  // in scales: of this block, and of it and the one before
};

// MXFP4 is multiplied as codes of 5 bits.
constexpr bool is_wide(int bits, bool mxfp4) { return bits > 4 || mxfp4; }

// Rows of activations. Float matrices read `values`, and quantized ones one of the other forms.
struct Activations {
  int rows, width;
  float* values;            // [rows][width]
  Block* blocks;            // [width / kBlock][rows], or null if no matrix needs them
  RunBlock *wide, *narrow;  // likewise: for weights with wide codes, and for the others

  float* row(int index) const { return values + size_t(index) * width; }
};

// Rows of floats, with room to quantize them.
class Table {
 public:
  Table(size_t rows, int width)
      : values_(rows * width),
        blocks_(rows * (width / kBlock)),
        wide_(rows * (width / kBlock)),
        narrow_(rows * (width / kBlock)),
        width_(width) {}
  float* operator[](size_t row) const { return values_.get() + row * width_; }
  int width() const { return width_; }

  // The first rows, as these matrices read them.
  Activations first(int rows, Isa isa, std::initializer_list<const Matrix*> readers) const {
    Activations x{rows, width_, values_.get()};
    for (const Matrix* matrix : readers) {
      if (!matrix->bits) continue;
      if (isa != Isa::avx2) {
        x.blocks = blocks_.get();
      } else if (is_wide(matrix->bits, matrix->exponents)) {
        x.wide = wide_.get();
      } else {
        x.narrow = narrow_.get();
      }
    }
    return x;
  }

 private:
  Scratch<float> values_;
  Scratch<Block> blocks_;
  Scratch<RunBlock> wide_, narrow_;
  int width_;
};

// Fills one row's blocks from its values.
template <Isa>
void quantize_row(const Activations& x, int row);

// Some rows of the activations times some outputs of a matrix, starting at a whole panel.
struct Product {
  const Matrix* matrix;
  int first_output, outputs;
  int first_row, rows;
  float* out;  // [rows][outputs]
  bool accumulate = false;
};

template <Isa>
void multiply(const Activations& x, std::span<const Product> products);

}  // namespace edgespec
