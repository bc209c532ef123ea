// The operations through which a formula marks where a kernel may round. They are exact, and can
// be read as such, except in a member of an ensemble.
#pragma once

#include <span>
#include <type_traits>
#include <utility>

#include "reference/matrix.h"
#include "reference/perturber.h"
#include "reference/products.h"

namespace attncheck::reference {

template <class T>
class Arithmetic {
 public:
  // Only double can be perturbed.
  explicit Arithmetic(Perturber* perturber = nullptr) : perturber_(perturber) {}

  // x
  Matrix<T> round(Role role, Matrix<T> x) const {
    perturb([&](auto& perturber) { perturber.round(role, elements(x)); });
    return x;
  }

  // x, as the result of one step of a computation
  Matrix<T> step(Matrix<T> x) const { return round(Role::intermediate, std::move(x)); }

  // x, as a running sum after one more term
  Matrix<T> advance(Matrix<T> x) const {
    perturb([&](auto& perturber) { perturber.advance(elements(x)); });
    return x;
  }

  // a · b
  template <class A, class B>
  Matrix<T> product(A&& a, B&& b) const {
    if constexpr (kIsDouble) {
      if (perturber_ != nullptr && perturber_->changes(Role::operand)) {
        return sum_of_products(round(Role::operand, std::forward<A>(a)),
                               round(Role::operand, std::forward<B>(b)));
      }
    }
    return sum_of_products(a, b);
  }

  // The sum of each row, as a column.
  Matrix<T> row_sums(const Matrix<T>& x) const {
    return sum_of_products(x, Matrix<T>::Ones(x.cols(), 1));
  }

  // `out`, as weighted means whose weights were divided by ±exp(lse) in each row. `divisors` is the
  // size of that sum as a kernel holds it, which for a softmax is after subtracting the maximum.
  Matrix<T> attended(Matrix<T> out, const Matrix<T>& /*lse*/, const Matrix<T>& /*divisors*/) const {
    return out;
  }

  // `value`, which jumps where `margin` crosses 0
  T guard(const T& margin, T value) const {
    perturb([&](auto& perturber) { value = perturber.guard(margin, value); });
    return value;
  }

  // x if it is positive, else slope · x
  T leaky_relu(const T& x, const T& slope) const {
    T value = x > 0 ? x : T(slope * x);
    perturb([&](auto& perturber) { value = perturber.kink(x, value, slope); });
    return value;
  }

 private:
  static constexpr bool kIsDouble = std::is_same_v<T, double>;

  static std::span<T> elements(Matrix<T>& x) { return {x.data(), static_cast<size_t>(x.size())}; }

  template <class Action>
  void perturb([[maybe_unused]] Action action) const {
    if constexpr (kIsDouble) {
      if (perturber_ != nullptr) {
        action(*perturber_);
      }
    }
  }

  Matrix<T> sum_of_products(const Matrix<T>& a, const Matrix<T>& b) const {
    Matrix<T> sums(a.rows(), b.cols());
    [[maybe_unused]] const ProductSize size{a.rows(), a.cols(), b.cols()};
    if constexpr (kIsDouble) {
      const bool rounds = perturber_ != nullptr && perturber_->rounds();
      Matrix<T> squares(rounds ? a.rows() : 0, b.cols());
      multiply_f64(size, a.data(), b.data(), sums.data(), rounds ? squares.data() : nullptr);
      if (rounds) {
        perturber_->accumulate(a.cols(), elements(squares), elements(sums));
      }
    } else if constexpr (std::is_same_v<T, long double>) {
      if (!multiply_in_pairs(size, a.data(), b.data(), Factor::as_it_is, sums.data())) {
        sums = a.lazyProduct(b);
      }
    } else {
      sums = a.lazyProduct(b);
    }
    return step(std::move(sums));
  }

  Perturber* perturber_;
};

}  // namespace attncheck::reference
