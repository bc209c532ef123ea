// Reverse-mode differentiation of f32 matrices, as a framework does it. The backward passes of the
// variants without a flash-style one are written on it.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "core/problem.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults {

class Graph;

// A matrix on a graph, and the gradient that has reached it.
struct GraphNode {
  Graph* graph;
  Matrix value;
  Matrix gradient;
  std::function<void(const Matrix& gradient)> pass_back;
};

class Var {
 public:
  explicit Var(GraphNode& node) : node_(&node) {}

  Graph& graph() const { return *node_->graph; }
  const Matrix& value() const { return node_->value; }
  Matrix& gradient() const { return node_->gradient; }
  int64_t rows() const { return value().rows; }
  int64_t cols() const { return value().cols; }

 private:
  GraphNode* node_;
};

class Graph {
 public:
  Graph(const Problem& of, const Quirks& with) : problem(of), quirks(with) {}

  // The tensor as rows of `cols` elements, by default along its last axis.
  Var input(const std::string& name);
  Var input(const std::string& name, int64_t cols);

  Var constant(Matrix value) { return add(std::move(value), nullptr); }
  Var add(Matrix value, std::function<void(const Matrix&)> pass_back);

  // Passes `grad_out` back from `out`, and stores every gradient.
  void differentiate(Var out, const TensorMap& outputs);

  const Problem& problem;
  const Quirks& quirks;

 private:
  std::deque<GraphNode> nodes_;
  std::map<std::string, Var> inputs_;
};

// One number for each row and column.
using ByPlace = std::function<float(int64_t row, int64_t col)>;
Matrix tabulated(int64_t rows, int64_t cols, const ByPlace& element);

// Each element is the one of x at the row-major position that `source` gives.
Var gathered(Var x, int64_t rows, int64_t cols,
             const std::function<int64_t(int64_t row, int64_t col)>& source);
Var rows_of(Var x, int64_t first, int64_t count);
Var columns_of(Var x, int64_t first, int64_t count);
Var transposed(Var x);
Var stacked_rows(Graph& graph, const std::vector<Var>& parts);
Var joined_columns(Graph& graph, const std::vector<Var>& parts);

// Either side may have one row or one column, which is then repeated.
Var operator+(Var a, Var b);
Var operator*(Var a, Var b);
Var operator+(Var x, float addend);
Var operator*(Var x, float factor);

Var matmul(Var a, Var b);
Var row_sums(Var x);

// x where `keep` is not 0. Nothing is read, or passed back, elsewhere.
Var where(Var x, const ByPlace& keep, float otherwise);

// The slope is a function of the argument and the result.
Var through(Var x, const std::function<float(float)>& function,
            const std::function<double(double x, double y)>& slope);

// The value of `value`, with its gradient passed to `path`.
Var rerouted(Var value, Var path);

// x, through which a kernel with that fault passes no gradient.
Var cut_by(Fault fault, Var x);

}  // namespace attncheck::faults
