#include "selftest/faults/autograd/graph.h"

#include <algorithm>
#include <numeric>

namespace attncheck::faults {
namespace {

void add_gradient(Var x, const Matrix& gradient) {
  std::vector<float>& sums = x.gradient().values;
  std::ranges::transform(sums, gradient.values, sums.begin(), std::plus());
}

// x, repeated to the shape that it has in an operation with `other`.
Var broadcast(Var x, Var other) {
  const int64_t rows = x.rows() == 1 ? other.rows() : x.rows();
  const int64_t cols = x.cols() == 1 ? other.cols() : x.cols();
  if (rows == x.rows() && cols == x.cols()) {
    return x;
  }
  return gathered(x, rows, cols,
                  [=](int64_t i, int64_t j) { return i % x.rows() * x.cols() + j % x.cols(); });
}

template <class Operation>
Matrix combined(Matrix a, const Matrix& b, Operation operation) {
  std::ranges::transform(a.values, b.values, a.values.begin(), operation);
  return a;
}

Matrix product_of_operands(const Matrix& a, const Matrix& b, const Quirks& quirks) {
  return product(as_operand(a, quirks), as_operand(b, quirks), quirks);
}

}  // namespace

Var Graph::input(const std::string& name) {
  const Tensor& tensor = problem.input(name);
  return input(name, tensor.rank() == 0 ? 1 : tensor.dim(-1));
}

Var Graph::input(const std::string& name, int64_t cols) {
  if (!inputs_.contains(name)) {
    const Tensor& tensor = problem.input(name);
    Matrix value(tensor.size() / cols, cols);
    value.values = tensor.values<float>();
    // No gradient is judged where such a value is read, and none may suffer where it is not. Only
    // a log-decay may be -inf.
    const auto is_wild = [&](float x) {
      return !std::isfinite(x) && !(name == "log_decay" && x < 0);
    };
    std::ranges::replace_if(value.values, is_wild, 0.0F);
    inputs_.emplace(name, constant(std::move(value)));
  }
  return inputs_.at(name);
}

Var Graph::add(Matrix value, std::function<void(const Matrix&)> pass_back) {
  Matrix gradient(value.rows, value.cols);
  nodes_.push_back({this, std::move(value), std::move(gradient), std::move(pass_back)});
  return Var(nodes_.back());
}

void Graph::differentiate(Var out, const TensorMap& outputs) {
  out.gradient().values = problem.input(kGradOut).values<float>();
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    if (node->pass_back) {
      node->pass_back(node->gradient);
    }
  }
  for (const auto& [name, tensor] : outputs) {
    if (!is_gradient(name)) {
      continue;
    }
    const auto input = inputs_.find(std::string(differentiated_by(name)));
    store(tensor, input == inputs_.end() ? Matrix(1, tensor.size()) : input->second.gradient(),
          quirks);
  }
}

Matrix tabulated(int64_t rows, int64_t cols, const ByPlace& element) {
  Matrix result(rows, cols);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) {
      result.at(i, j) = element(i, j);
    }
  }
  return result;
}

Var gathered(Var x, int64_t rows, int64_t cols,
             const std::function<int64_t(int64_t, int64_t)>& source) {
  std::vector<int64_t> sources;
  sources.reserve(rows * cols);
  Matrix value = tabulated(rows, cols, [&](int64_t i, int64_t j) {
    return x.value().values[sources.emplace_back(source(i, j))];
  });
  return x.graph().add(std::move(value), [x, sources = std::move(sources)](const Matrix& gradient) {
    for (size_t i = 0; i < sources.size(); ++i) {
      x.gradient().values[sources[i]] += gradient.values[i];
    }
  });
}

Var rows_of(Var x, int64_t first, int64_t count) {
  return gathered(x, count, x.cols(),
                  [&](int64_t i, int64_t j) { return (first + i) * x.cols() + j; });
}

Var columns_of(Var x, int64_t first, int64_t count) {
  return gathered(x, x.rows(), count,
                  [&](int64_t i, int64_t j) { return i * x.cols() + first + j; });
}

Var transposed(Var x) {
  return gathered(x, x.cols(), x.rows(), [&](int64_t i, int64_t j) { return j * x.cols() + i; });
}

Var stacked_rows(Graph& graph, const std::vector<Var>& parts) {
  Matrix value;
  for (const Var part : parts) {
    value.rows += part.rows();
    value.cols = part.cols();
    value.values.insert(value.values.end(), part.value().values.begin(), part.value().values.end());
  }
  return graph.add(std::move(value), [parts](const Matrix& gradient) {
    int64_t first = 0;
    for (const Var part : parts) {
      add_gradient(part, gradient.row_block(first, part.rows()));
      first += part.rows();
    }
  });
}

Var joined_columns(Graph& graph, const std::vector<Var>& parts) {
  std::vector<Var> turned;
  std::ranges::transform(parts, std::back_inserter(turned), transposed);
  return transposed(stacked_rows(graph, turned));
}

Var operator+(Var a, Var b) {
  const Var left = broadcast(a, b);
  const Var right = broadcast(b, a);
  return a.graph().add(combined(left.value(), right.value(), std::plus()),
                       [=](const Matrix& gradient) {
                         add_gradient(left, gradient);
                         add_gradient(right, gradient);
                       });
}

Var operator*(Var a, Var b) {
  const Var left = broadcast(a, b);
  const Var right = broadcast(b, a);
  return a.graph().add(combined(left.value(), right.value(), std::multiplies()),
                       [=](const Matrix& gradient) {
                         add_gradient(left, combined(gradient, right.value(), std::multiplies()));
                         add_gradient(right, combined(gradient, left.value(), std::multiplies()));
                       });
}

Var operator+(Var x, float addend) {
  return through(
      x, [=](float y) { return y + addend; }, [](double, double) { return 1.0; });
}

Var operator*(Var x, float factor) {
  return through(
      x, [=](float y) { return y * factor; }, [=](double, double) { return factor; });
}

Var matmul(Var a, Var b) {
  const Quirks& quirks = a.graph().quirks;
  return a.graph().add(
      product_of_operands(a.value(), b.value(), quirks), [a, b, &quirks](const Matrix& gradient) {
        add_gradient(a, product_of_operands(gradient, b.value().transposed(), quirks));
        add_gradient(b, product_of_operands(a.value().transposed(), gradient, quirks));
      });
}

Var row_sums(Var x) {
  Matrix sums = tabulated(x.rows(), 1, [&](int64_t i, int64_t) {
    return std::accumulate(x.value().row(i).begin(), x.value().row(i).end(), 0.0F);
  });
  return x.graph().add(std::move(sums), [x](const Matrix& gradient) {
    add_gradient(
        x, tabulated(x.rows(), x.cols(), [&](int64_t i, int64_t) { return gradient.at(i, 0); }));
  });
}

Var where(Var x, const ByPlace& keep, float otherwise) {
  const auto or_else = [](float other) {
    return [other](float value, float kept) { return kept != 0 ? value : other; };
  };
  const Matrix kept = tabulated(x.rows(), x.cols(), keep);
  return x.graph().add(combined(x.value(), kept, or_else(otherwise)), [=](const Matrix& gradient) {
    add_gradient(x, combined(gradient, kept, or_else(0)));
  });
}

Var through(Var x, const std::function<float(float)>& function,
            const std::function<double(double, double)>& slope) {
  const Matrix value = mapped(x.value(), function);
  return x.graph().add(value, [=](const Matrix& gradient) {
    for (size_t i = 0; i < value.values.size(); ++i) {
      x.gradient().values[i] +=
          static_cast<float>(gradient.values[i] * slope(x.value().values[i], value.values[i]));
    }
  });
}

Var rerouted(Var value, Var path) {
  return value.graph().add(value.value(),
                           [path](const Matrix& gradient) { add_gradient(path, gradient); });
}

Var cut_by(Fault fault, Var x) {
  return x.graph().quirks.has(fault) ? x.graph().constant(x.value()) : x;
}

}  // namespace attncheck::faults
