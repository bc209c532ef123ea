// A tape in one number type. Include it only where that type is instantiated.
#pragma once

#include <functional>
#include <vector>

#include "core/error.h"
#include "reference/formulas/common.h"
#include "reference/gradients/tape.h"

namespace attncheck::reference {

template <class T>
class TapeOf final : public Tape {
 public:
  // Only double can be perturbed.
  explicit TapeOf(Perturber* perturber = nullptr)
      : m(perturber),
        perturber_(perturber),
        rounds_(perturber != nullptr && perturber->rounds()),
        recomputes_(rounds_ && perturber->recomputes()) {}

  void clear() override {
    values_ = {T(0)};
    exact_.assign(recomputes_ ? 1 : 0, T(0));
    origins_ = {Origin()};
    blocks_.clear();
  }

  Node number(double value) override { return push(T(value), {}); }

  Node apply(Binary operation, Node a, Node b) override {
    constexpr Rule kRules[] = {Rule::sum, Rule::difference, Rule::product, Rule::quotient};
    const Node node = push(compute(operation, values_[a], values_[b]),
                           {kRules[static_cast<size_t>(operation)], a, b});
    if (recomputes_) {
      exact_[node] = compute(operation, exact_[a], exact_[b]);
    }
    return node;
  }

  Node apply(Unary function, Node a) override {
    const T x = values_[a];
    switch (function) {
      case Unary::abs:
        return with_slope(a, abs(x), x < 0 ? -1 : 1);
      case Unary::cos:
        return with_slope(a, cos(x), -sin(x));
      case Unary::exp:
        return own_slope(a, exp(x));
      case Unary::log:
        return with_slope(a, log(x), 1 / x);
      case Unary::sigmoid:
        return squashed_by_sigmoid(a, sigmoid(x));
      case Unary::sin:
        return with_slope(a, sin(x), cos(x));
      case Unary::sqrt:
        return with_slope(a, sqrt(x), 1 / (2 * sqrt(x)));
      case Unary::tanh:
        return squashed_by_tanh(a, tanh(x));
      default:
        return push(x, {});
    }
  }

  std::partial_ordering compare(Node a, Node b) const override {
    using Order = std::partial_ordering;
    if (values_[a] == values_[b]) {
      return Order::equivalent;
    }
    if (values_[a] < values_[b]) {
      return Order::less;
    }
    return values_[a] > values_[b] ? Order::greater : Order::unordered;
  }

  bool is_finite(Node a) const override { return isfinite(values_[a]); }

  Nodes round(Role role, const Nodes& x) override {
    return both_ways(x, [this, role](Matrix<T> y) { return m.round(role, std::move(y)); });
  }

  Nodes advance(const Nodes& x) override {
    return both_ways(x, [this](Matrix<T> y) { return m.advance(std::move(y)); });
  }

  Nodes product(const Nodes& a, const Nodes& b) override {
    const auto exact = [&] {
      return Arithmetic<T>().product(gather(exact_, a), gather(exact_, b));
    };
    return block(m.product(values(a), values(b)), exact, [this, a, b](const Matrix<T>& gradient) {
      const Matrix<T> weights = m.step(gradient);
      pass_back(a, m.round(Role::operand, weighted(weights, saved(b).transpose())));
      const Matrix<T> of_b = weighted(weights.transpose(), saved(a)).transpose();
      pass_back(b, m.round(Role::operand, of_b));
    });
  }

  Nodes row_sums(const Nodes& x) override {
    const auto exact = [&]() -> Matrix<T> { return gather(exact_, x).rowwise().sum(); };
    return block(m.row_sums(values(x)), exact, [this, x](const Matrix<T>& gradient) {
      pass_back(x, m.step(gradient).replicate(1, x.cols()));
    });
  }

  // A kernel that divides last, as a flash kernel does, takes Σ p·dp as a sum over the stored
  // output. That one's error cancels against nothing, and acts as a gradient of `lse`.
  Nodes attended(const Nodes& out, const Nodes& lse, const Nodes& divisors) override {
    if (!rounds_) {
      return out;
    }
    return block(
        values(out), [&] { return gather(exact_, out); },
        [this, out, lse, divisors](const Matrix<T>& gradient) {
          const Matrix<T> stored = m.round(Role::operand, m.step(values(out)));
          const Matrix<T> divided = rounded_over(gradient, values(divisors));
          const Matrix<T> exact = divided.cwiseProduct(values(out)).rowwise().sum();
          pass_back(out, divided);
          pass_back(lse, exact - m.row_sums(gradient.cwiseProduct(stored)));
        });
  }

  Node guard(Node margin, Node value) override {
    return with_slope(value, m.guard(values_[margin], values_[value]), 1);
  }

  Node leaky_relu(Node x, Node slope) override {
    const T value = m.leaky_relu(values_[x], values_[slope]);
    if (rounds_) {
      return with_slope(x, value, perturber_->slope_at_kink(static_cast<double>(values_[slope])));
    }
    return with_slope(x, value, values_[x] > 0 ? T(1) : values_[slope]);
  }

  void backward(std::span<const Node> outputs, std::span<const double> weights) override {
    gradients_.assign(values_.size(), T(0));
    terms_.assign(rounds_ ? values_.size() : 0, {});
    for (size_t i = 0; i < outputs.size(); ++i) {
      add(outputs[i], T(weights[i]));
    }
    for (Node node = next() - 1; node > 0; --node) {
      add_summation_error(node);
      // What is never read has the gradient 0, and may hold NaN.
      if (gradients_[node] != 0) {
        step_back(node);
      }
      if (!blocks_.empty() && blocks_.back().first == node) {
        const Block& last = blocks_.back();
        last.backward(Eigen::Map<Matrix<T>>(&gradients_[node], last.rows, last.columns));
        blocks_.pop_back();
      }
    }
  }

  double gradient(Node input) const override { return static_cast<double>(gradients_[input]); }

 private:
  // About 60 bytes go with each node in f64, so this is 4 GB for each thread.
  static constexpr Node kMostNodes = 1 << 26;

  enum class Rule : uint8_t { none, sum, difference, product, quotient, slope };

  struct Origin {
    Rule rule = Rule::none;
    Node a = 0;
    Node b = 0;  // under Rule::slope, it holds the derivative
  };

  // A matrix that was computed in one go, and is differentiated in one go.
  struct Block {
    Node first;
    Index rows;
    Index columns;
    std::function<void(const Matrix<T>&)> backward;
  };

  // What was summed into one gradient.
  struct Terms {
    int64_t count = 0;
    double squares = 0;
  };

  Node next() const { return static_cast<Node>(values_.size()); }

  Node push(T value, Origin origin) {
    if (next() == kMostNodes) {
      refuse(
          "the gradients of this case are past the limit of {} recorded operations; judge a "
          "shorter one",
          kMostNodes);
    }
    if (recomputes_) {
      exact_.push_back(value);
    }
    values_.push_back(std::move(value));
    origins_.push_back(origin);
    return next() - 1;
  }

  Node with_slope(Node a, const T& value, const T& slope) {
    const Node held = push(slope, {});
    const Node node = push(value, {Rule::slope, a, held});
    if (recomputes_ && exact_[a] != values_[a]) {
      // To first order, which is as far as rounding errors count.
      exact_[node] += slope * (exact_[a] - values_[a]);
    }
    return node;
  }

  Node own_slope(Node a, const T& value) { return with_slope(a, value, value); }

  static T compute(Binary operation, const T& a, const T& b) {
    switch (operation) {
      case Binary::add:
        return a + b;
      case Binary::subtract:
        return a - b;
      case Binary::multiply:
        return a * b;
      default:
        return a / b;
    }
  }

  T rounded(Role role, const T& x) const {
    return rounds_ ? m.round(role, Matrix<T>::Constant(1, 1, x))(0, 0) : x;
  }

  // Only the product's way back rounds the gradient over the divisor, and a large one makes it
  // subnormal in f16. A kernel's divisor is rounded too, so it is never just a power of two.
  Matrix<T> rounded_over(const Matrix<T>& gradient, const Matrix<T>& divisors) const {
    // A small one may make it overflow. Rounding notes that, and adds no error that `held` lacks.
    m.round(Role::operand, scale_rows(gradient, reciprocal(divisors)));
    const T no_power_of_two(1.1);
    const Matrix<T> held =
        each(divisors, [&](const T& d) { return T(no_power_of_two * (d > 1 ? d : T(1))); });
    return scale_rows(m.round(Role::operand, scale_rows(gradient, reciprocal(held))), held);
  }

  // Kernels work these slopes out from the rounded result, and they cancel where it saturates.
  Node squashed_by_tanh(Node a, const T& t) {
    const T stored = rounded(Role::tanh, t);
    return with_slope(a, t, 1 - stored * stored);
  }

  Node squashed_by_sigmoid(Node a, const T& s) {
    const T stored = rounded(Role::intermediate, s);
    return with_slope(a, s, stored * (1 - stored));
  }

  Matrix<T> values(const Nodes& nodes) const { return gather(values_, nodes); }

  // An operand as the backward pass has it. If it is recomputed, it errs the other way.
  Matrix<T> saved(const Nodes& nodes) const {
    return recomputes_ ? Matrix<T>(T(2) * gather(exact_, nodes) - values(nodes)) : values(nodes);
  }

  static Matrix<T> gather(const std::vector<T>& from, const Nodes& nodes) {
    Matrix<T> result(nodes.rows(), nodes.cols());
    for (Index i = 0; i < nodes.size(); ++i) {
      result.data()[i] = from[nodes.data()[i]];
    }
    return result;
  }

  template <class Exact>
  Nodes block(const Matrix<T>& result, const Exact& exact,
              std::function<void(const Matrix<T>&)> backward) {
    Nodes nodes(result.rows(), result.cols());
    if (nodes.size() > 0) {
      blocks_.push_back({next(), nodes.rows(), nodes.cols(), std::move(backward)});
    }
    for (Index i = 0; i < nodes.size(); ++i) {
      nodes.data()[i] = push(result.data()[i], {});
    }
    if (recomputes_) {
      std::copy_n(exact().data(), nodes.size(), exact_.end() - nodes.size());
    }
    return nodes;
  }

  template <class Rounding>
  Nodes both_ways(const Nodes& x, Rounding rounding) {
    if (!rounds_) {
      return x;
    }
    return block(
        rounding(values(x)), [&] { return gather(exact_, x); },
        [this, x, rounding](const Matrix<T>& gradient) { pass_back(x, rounding(gradient)); });
  }

  // weights·x, in which a weight of 0 does not read its row of x.
  Matrix<T> weighted(const Matrix<T>& weights, const Matrix<T>& x) const {
    const Mask read = weights.unaryExpr([](const T& weight) { return weight != 0; });
    return sum_over_visible(m, weights, read, x);
  }

  void add(Node node, const T& term) {
    gradients_[node] += term;
    if (rounds_) {
      ++terms_[node].count;
      terms_[node].squares += static_cast<double>(term * term);
    }
  }

  void pass_back(const Nodes& nodes, const Matrix<T>& gradient) {
    for (Index i = 0; i < nodes.size(); ++i) {
      add(nodes.data()[i], gradient.data()[i]);
    }
  }

  // Two terms round once, and the next marked step stands for that.
  void add_summation_error(Node node) {
    if constexpr (std::is_same_v<T, double>) {
      if (rounds_ && terms_[node].count > 2) {
        const Terms& terms = terms_[node];
        perturber_->accumulate(terms.count, {&terms.squares, 1}, {&gradients_[node], 1});
      }
    }
  }

  void step_back(Node node) {
    const auto [rule, a, b] = origins_[node];
    const T& gradient = gradients_[node];
    switch (rule) {
      case Rule::sum:
        add(a, gradient);
        return add(b, gradient);
      case Rule::difference:
        add(a, gradient);
        return add(b, -gradient);
      case Rule::product:
        add(a, gradient * values_[b]);
        return add(b, gradient * values_[a]);
      case Rule::quotient:
        add(a, gradient / values_[b]);
        return add(b, -gradient * values_[node] / values_[b]);
      case Rule::slope:
        return add(a, gradient * values_[b]);
      case Rule::none:
        return;
    }
  }

  Arithmetic<T> m;
  Perturber* perturber_;
  bool rounds_;
  bool recomputes_;
  std::vector<T> values_;
  std::vector<T> exact_;  // without any rounding; kept only if it recomputes
  std::vector<Origin> origins_;
  std::vector<Block> blocks_;
  std::vector<T> gradients_;
  std::vector<Terms> terms_;
};

}  // namespace attncheck::reference
