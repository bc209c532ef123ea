// The reverse-mode scalar. Every operation on it goes onto this thread's tape.
#pragma once

#include <limits>
#include <type_traits>

#include "reference/arithmetic.h"
#include "reference/gradients/tape.h"

namespace attncheck::reference {

class Tracked {
 public:
  Tracked() = default;

  template <class Number>
  requires std::is_arithmetic_v<Number> Tracked(Number value)
      : node_(value == 0 ? 0 : tape().number(static_cast<double>(value))) {}

  static Tracked at(Node node) {
    Tracked result;
    result.node_ = node;
    return result;
  }

  Node node() const { return node_; }

  friend Tracked operator+(Tracked a, Tracked b) { return a.with(Binary::add, b); }
  friend Tracked operator-(Tracked a, Tracked b) { return a.with(Binary::subtract, b); }
  friend Tracked operator*(Tracked a, Tracked b) { return a.with(Binary::multiply, b); }
  friend Tracked operator/(Tracked a, Tracked b) { return a.with(Binary::divide, b); }
  Tracked operator-() const { return Tracked() - *this; }
  Tracked& operator+=(Tracked other) { return *this = *this + other; }
  Tracked& operator-=(Tracked other) { return *this = *this - other; }
  Tracked& operator*=(Tracked other) { return *this = *this * other; }
  Tracked& operator/=(Tracked other) { return *this = *this / other; }

  friend std::partial_ordering operator<=>(Tracked a, Tracked b) {
    return tape().compare(a.node_, b.node_);
  }
  friend bool operator==(Tracked a, Tracked b) { return std::is_eq(a <=> b); }
  friend bool isfinite(Tracked x) { return tape().is_finite(x.node_); }

  friend Tracked abs(Tracked x) { return x.through(Unary::abs); }
  friend Tracked cos(Tracked x) { return x.through(Unary::cos); }
  friend Tracked exp(Tracked x) { return x.through(Unary::exp); }
  friend Tracked log(Tracked x) { return x.through(Unary::log); }
  friend Tracked sigmoid(Tracked x) { return x.through(Unary::sigmoid); }
  friend Tracked sin(Tracked x) { return x.through(Unary::sin); }
  friend Tracked sqrt(Tracked x) { return x.through(Unary::sqrt); }
  friend Tracked tanh(Tracked x) { return x.through(Unary::tanh); }
  friend Tracked as_constant(Tracked x) { return x.through(Unary::constant); }

  static Tape& tape() { return *Tape::current(); }

 private:
  using Binary = Tape::Binary;
  using Unary = Tape::Unary;

  Tracked with(Binary operation, Tracked other) const {
    return at(tape().apply(operation, node_, other.node_));
  }
  Tracked through(Unary function) const { return at(tape().apply(function, node_)); }

  Node node_ = 0;
};

}  // namespace attncheck::reference

template <>
struct std::numeric_limits<attncheck::reference::Tracked> : std::numeric_limits<double> {
  static attncheck::reference::Tracked infinity() { return INFINITY; }
};

namespace attncheck::reference {

inline Nodes nodes_of(const Matrix<Tracked>& x) {
  return x.unaryExpr([](Tracked element) { return element.node(); });
}

inline Matrix<Tracked> tracked(const Nodes& nodes) {
  return nodes.unaryExpr([](Node node) { return Tracked::at(node); });
}

// While a formula is recorded, floating tensors hold nodes in place of numbers.
template <>
inline Matrix<Tracked> load(const Tensor& tensor) {
  return is_float(tensor.dtype()) ? tracked(load<Node>(tensor))
                                  : Matrix<Tracked>(load<double>(tensor).cast<Tracked>());
}

template <>
inline void store(const Matrix<Tracked>& matrix, const Tensor& tensor) {
  store(nodes_of(matrix), tensor);
}

template <>
class Arithmetic<Tracked> {
  using Tracks = Matrix<Tracked>;

 public:
  Tracks round(Role role, const Tracks& x) const { return tracked(tape_.round(role, nodes_of(x))); }
  Tracks step(const Tracks& x) const { return round(Role::intermediate, x); }
  Tracks advance(const Tracks& x) const { return tracked(tape_.advance(nodes_of(x))); }
  Tracks row_sums(const Tracks& x) const { return tracked(tape_.row_sums(nodes_of(x))); }

  Tracks product(const Tracks& a, const Tracks& b) const {
    return tracked(tape_.product(nodes_of(a), nodes_of(b)));
  }

  Tracks attended(const Tracks& out, const Tracks& lse, const Tracks& divisors) const {
    return tracked(tape_.attended(nodes_of(out), nodes_of(lse), nodes_of(divisors)));
  }

  Tracked guard(Tracked margin, Tracked value) const {
    return Tracked::at(tape_.guard(margin.node(), value.node()));
  }

  Tracked leaky_relu(Tracked x, Tracked slope) const {
    return Tracked::at(tape_.leaky_relu(x.node(), slope.node()));
  }

 private:
  Tape& tape_ = Tracked::tape();
};

}  // namespace attncheck::reference
