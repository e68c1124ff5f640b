// What the layers of one pass share: its rows, the residual stream and working memory.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>

#include "stack.h"
#include "threads.h"

namespace edgespec {

struct Row {
  const Part* part;
  int index;  // in its part

  int position() const { return part->position + index; }
  bool scored() const { return index >= part->rows - part->scored; }
};

// Tables that are in use at the same time have different names.
enum class Use { residual, normed, first, second, third, fourth, mixed, taped, branch, sum, layer_inputs };

// Where a branch puts its result.
struct Sink {
  const Table& table;
  bool accumulate;
};

template <Isa I>
class Step {
 public:
  Step(const Stack& stack, const Pass& pass) : stack(stack), pass(pass), rows(rows_of(pass)) {
    angles_.reserve(stack.ropes.size());
    for (const Rope& rope : stack.ropes) angles_.emplace_back(count, 2 * rope.pairs);
  }

  // The same memory serves every layer. By default it has a row for each of the pass's.
  const Table& table(Use use, int width, int height = 0) {
    height = height ? height : count;
    return tables_.try_emplace({use, width, height}, height, width).first->second;
  }

  const Table& residual() { return table(Use::residual, hidden); }
  float* angles(int rope, int row) const { return angles_[rope][row]; }

  Product into(const Table& table, const Matrix& matrix) const {
    return {&matrix, 0, matrix.outputs, 0, count, table[0]};
  }

  Product into(Sink sink, const Matrix& matrix) const {
    return {&matrix, 0, matrix.outputs, 0, count, sink.table[0], sink.accumulate};
  }

  // Has `fill` write each row of x, and then multiplies.
  template <class Fill>
  void project(const Activations& x, Fill fill, std::span<const Product> products) const {
    parallel_for(x.rows, [&](int row) { fill(row), quantize_row<I>(x, row); });
    multiply<I>(x, products);
  }

  // The last product of a branch.
  template <class Fill>
  void project_out(const Table& x, Fill fill, const Matrix& matrix, Sink sink) const {
    const Product product = into(sink, matrix);
    project(x.first(count, I, {&matrix}), fill, {&product, 1});
  }

  // The first products of a branch. They read the residual stream, normalized if there is a gain.
  template <class... Products>
  void project_in(Numbers gain, Products... products) {
    const Table &from = residual(), &to = table(Use::normed, hidden);
    const Product all[] = {products...};
    project(to.first(count, I, {products.matrix...}), [&](int row) { read(from[row], gain, to[row]); }, all);
  }

  void read(const float* row, Numbers gain, float* out) const {
    if (gain) return rms_norm<I>(row, gain, stack.epsilon, out, hidden);
    std::copy_n(row, hidden, out);
  }

  const Stack& stack;
  const Pass& pass;
  const std::vector<Row> rows;
  const int count = rows.size(), hidden = stack.embedding.inputs;
  int layer = 0;              // the one that is running
  bool only_caching = false;  // nothing will read this branch's result

 private:
  static std::vector<Row> rows_of(const Pass& pass) {
    std::vector<Row> rows;
    for (const Part& part : pass.parts) {
      for (int index = 0; index < part.rows; ++index) rows.push_back({&part, index});
    }
    return rows;
  }

  std::map<std::tuple<Use, int, int>, Table> tables_;
  std::vector<Table> angles_;
};

}  // namespace edgespec
