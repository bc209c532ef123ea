#pragma once

#include "reference/formulas/common.h"

namespace attncheck::reference {

// The angles θ = position·base^(−2c/R), one row per token and one column per pair.
template <class T>
struct Rotation {
  Matrix<T> cosines;
  Matrix<T> sines;
};

// `positions` is a column.
template <class T>
Rotation<T> rotation(const Arithmetic<T>& m, const Matrix<T>& positions, const T& base,
                     Index rotary_dim) {
  const T log_base = log(base);
  Matrix<T> exponents(1, rotary_dim / 2);
  for (Index c = 0; c < exponents.cols(); ++c) {
    exponents(0, c) = T(-2 * c) / T(rotary_dim) * log_base;
  }
  const auto wide = [&](const Matrix<T>& x) { return m.round(Role::accumulator, x); };
  const Matrix<T> frequencies = wide(each(wide(exponents), [](const T& x) { return T(exp(x)); }));
  const Matrix<T> theta = wide(positions.lazyProduct(frequencies));
  return {m.step(each(theta, [](const T& x) { return T(cos(x)); })),
          m.step(each(theta, [](const T& x) { return T(sin(x)); }))};
}

// (a, b) → (a·cos θ − b·sin θ, b·cos θ + a·sin θ)
template <class T>
Matrix<T> rotate(const Arithmetic<T>& m, Matrix<T> x, const Rotation<T>& by, bool interleaved) {
  const Index pairs = by.cosines.cols();
  const auto firsts = Eigen::seqN(Index{0}, pairs, Index{interleaved ? 2 : 1});
  const auto seconds = Eigen::seqN(interleaved ? 1 : pairs, pairs, Index{interleaved ? 2 : 1});
  const Matrix<T> a = x(Eigen::all, firsts);
  const Matrix<T> b = x(Eigen::all, seconds);
  const auto times = [&](const Matrix<T>& u, const Matrix<T>& w) {
    return m.step(u.cwiseProduct(w));
  };
  x(Eigen::all, firsts) = m.step(times(a, by.cosines) - times(b, by.sines));
  x(Eigen::all, seconds) = m.step(times(b, by.cosines) + times(a, by.sines));
  return x;
}

template <class T>
Matrix<T> consecutive_positions(int64_t first, int64_t count) {
  Matrix<T> positions(count, 1);
  for (int64_t t = 0; t < count; ++t) {
    positions(t, 0) = T(first + t);
  }
  return positions;
}

template <class T>
void rope(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Params& params = problem.params;
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    Matrix<T> positions = consecutive_positions<T>(0, problem.dim("L"));
    if (const Tensor* given = problem.find("positions")) {
      positions = load<T>(given->select(0, b)).transpose();
    }
    const T offset(params.integer("position_offset"));
    positions = each(positions, [&](const T& position) { return T(position + offset); });
    const auto by = rotation<T>(m, positions, params.real("base"), params.integer("rotary_dim"));
    for (int64_t h = 0; h < problem.dim("H"); ++h) {
      const Matrix<T> x = load<T>(head_of(problem.input("x"), b, h));
      store(rotate(m, x, by, params.flag("interleaved")), head_of(outputs.at("out"), b, h));
    }
  }
}

}  // namespace attncheck::reference
