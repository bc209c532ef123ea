// A record of a computation, which can be walked backward for its gradients. The numbers stay on
// the tape, so the formulas are compiled once for tapes of every precision.
#pragma once

#include <compare>
#include <cstdint>
#include <span>

#include "core/contract.h"
#include "reference/matrix.h"

namespace attncheck::reference {

// A place on the tape. Place 0 holds the constant 0.
using Node = int32_t;
using Nodes = Matrix<Node>;

class Tape {
 public:
  enum class Binary : uint8_t { add, subtract, multiply, divide };
  enum class Unary : uint8_t { abs, cos, exp, log, sigmoid, sin, sqrt, tanh, constant };

  virtual ~Tape() = default;

  // The tape that this thread is writing.
  static Tape*& current() {
    thread_local Tape* tape = nullptr;
    return tape;
  }

  virtual void clear() = 0;

  // Consecutive calls give consecutive nodes.
  virtual Node number(double value) = 0;
  virtual Node apply(Binary operation, Node a, Node b) = 0;
  virtual Node apply(Unary function, Node a) = 0;
  virtual std::partial_ordering compare(Node a, Node b) const = 0;
  virtual bool is_finite(Node a) const = 0;

  // As in Arithmetic. Where a kernel may round a value, it may round the gradient too.
  virtual Nodes round(Role role, const Nodes& x) = 0;
  virtual Nodes advance(const Nodes& x) = 0;
  virtual Nodes product(const Nodes& a, const Nodes& b) = 0;
  virtual Nodes row_sums(const Nodes& x) = 0;
  virtual Nodes attended(const Nodes& out, const Nodes& lse, const Nodes& divisors) = 0;
  virtual Node guard(Node margin, Node value) = 0;
  virtual Node leaky_relu(Node x, Node slope) = 0;

  // Differentiates Σ outputs·weights. After that, gradient() has the result.
  virtual void backward(std::span<const Node> outputs, std::span<const double> weights) = 0;
  virtual double gradient(Node input) const = 0;
};

}  // namespace attncheck::reference
