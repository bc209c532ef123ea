#pragma once

#include <utility>

#include "reference/formulas/common.h"
#include "reference/rope_plan.h"

namespace attncheck::reference {

// One row per token and one column per pair.
template <class T>
struct Rotation {
  Matrix<T> cosines;
  Matrix<T> sines;
  bool is_given = false;  // as tables, which hold no rounding of the kernel's
};

// base^(−2c/R), as a row.
template <class T>
Matrix<T> plain_frequencies(const Arithmetic<T>& m, const T& base, Index rotary_dim) {
  const T log_base = log(base);
  Matrix<T> exponents(1, rotary_dim / 2);
  for (Index c = 0; c < exponents.cols(); ++c) {
    exponents(0, c) = T(-2 * c) / T(rotary_dim) * log_base;
  }
  const auto wide = [&](const Matrix<T>& x) { return m.round(Role::accumulator, x); };
  return wide(each(wide(exponents), [](const T& x) { return T(exp(x)); }));
}

// By the angles θ = positions·frequencies, and lengthened by `gain`.
template <class T>
Rotation<T> rotation_by(const Arithmetic<T>& m, const Matrix<T>& positions,
                        const Matrix<T>& frequencies, double gain = 1) {
  const Matrix<T> theta = m.round(Role::accumulator, positions.lazyProduct(frequencies));
  const auto table = [&](const Matrix<T>& values) {
    return m.step(gain == 1 ? values : Matrix<T>(m.round(Role::accumulator, values) * T(gain)));
  };
  return {table(each(theta, [](const T& x) { return T(cos(x)); })),
          table(each(theta, [](const T& x) { return T(sin(x)); }))};
}

// `positions` is a column.
template <class T>
Rotation<T> rotation(const Arithmetic<T>& m, const Matrix<T>& positions, const T& base,
                     Index rotary_dim) {
  return rotation_by(m, positions, plain_frequencies(m, base, rotary_dim));
}

// The first channel of each pair, or the second.
inline auto channels_of_pairs(Index pairs, bool interleaved, bool second) {
  const Index first = !second ? 0 : interleaved ? 1 : pairs;
  return Eigen::seqN(first, pairs, Index{interleaved ? 2 : 1});
}

// (a, b) → (a·cos θ − b·sin θ, b·cos θ + a·sin θ). Tables of full width have an entry for each.
template <class T>
Matrix<T> rotate(const Arithmetic<T>& m, Matrix<T> x, const Rotation<T>& for_a,
                 const Rotation<T>& for_b, bool interleaved) {
  const auto firsts = channels_of_pairs(for_a.cosines.cols(), interleaved, false);
  const auto seconds = channels_of_pairs(for_a.cosines.cols(), interleaved, true);
  const Matrix<T> a = x(Eigen::all, firsts);
  const Matrix<T> b = x(Eigen::all, seconds);
  const auto times = [&](const Matrix<T>& u, const Matrix<T>& w) {
    // On the way back, the step on u rounds a gradient's product with w. The rounding of a computed
    // table already stands for that.
    return m.step((for_a.is_given ? m.step(u) : u).cwiseProduct(w));
  };
  x(Eigen::all, firsts) = m.step(times(a, for_a.cosines) - times(b, for_a.sines));
  x(Eigen::all, seconds) = m.step(times(b, for_b.cosines) + times(a, for_b.sines));
  return x;
}

template <class T>
Matrix<T> rotate(const Arithmetic<T>& m, Matrix<T> x, const Rotation<T>& by, bool interleaved) {
  return rotate(m, std::move(x), by, by, interleaved);
}

template <class T>
Matrix<T> consecutive_positions(int64_t first, int64_t count) {
  Matrix<T> positions(count, 1);
  for (int64_t t = 0; t < count; ++t) {
    positions(t, 0) = T(first + t);
  }
  return positions;
}

// As a row.
template <class T>
Matrix<T> rope_frequencies(const Arithmetic<T>& m, const Problem& problem) {
  if (const Tensor* given = problem.find("inv_freq")) {
    return load<T>(*given);
  }
  const RopeScaling scaling(problem);
  const auto rounded = [&](const T& x) -> T {
    return m.round(Role::accumulator, Matrix<T>::Constant(1, 1, x))(0, 0);
  };
  Matrix<T> frequencies(1, problem.params.integer("rotary_dim") / 2);
  Index next = 0;
  for (const int64_t pairs : frequency_runs(problem)) {
    const Matrix<T> plain = plain_frequencies(m, T(problem.params.real("base")), 2 * pairs);
    for (Index c = 0; c < pairs; ++c) {
      frequencies(0, next++) = scaling.scaled(plain(0, c), c, rounded);
    }
  }
  return frequencies;
}

template <class T>
Rotation<T> rotation_by_positions(const Arithmetic<T>& m, const Problem& problem, int64_t b) {
  const T offset(problem.params.integer("position_offset"));
  const Matrix<T> positions = each(load<T>(positions_of(problem, b)),
                                   [&](const T& position) { return T(position + offset); });
  const Matrix<T> frequencies = rope_frequencies(m, problem);
  const Shape axes = axes_of_pairs(problem);
  Matrix<T> by_axis = Matrix<T>::Zero(positions.cols(), frequencies.cols());
  for (Index c = 0; c < frequencies.cols(); ++c) {
    by_axis(axes[c], c) = frequencies(0, c);
  }
  return rotation_by(m, positions, by_axis, problem.params.real("attention_factor"));
}

// For the first channel of each pair, and for the second.
template <class T>
std::pair<Rotation<T>, Rotation<T>> rotations_of(const Arithmetic<T>& m, const Problem& problem,
                                                 int64_t b) {
  if (problem.find("cos") == nullptr) {
    const Rotation<T> by = rotation_by_positions(m, problem, b);
    return {by, by};
  }
  const Rotation<T> tables = {m.step(load<T>(table_rows_of(problem, "cos", b))),
                              m.step(load<T>(table_rows_of(problem, "sin", b))), /*is_given=*/true};
  if (problem.params.word("table_width") == "half") {
    return {tables, tables};
  }
  const auto part = [&](bool second) {
    const auto channels =
        channels_of_pairs(tables.cosines.cols() / 2, problem.params.flag("interleaved"), second);
    return Rotation<T>{tables.cosines(Eigen::all, channels), tables.sines(Eigen::all, channels),
                       /*is_given=*/true};
  };
  return {part(false), part(true)};
}

template <class T>
void rope(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    const auto [for_a, for_b] = rotations_of(m, problem, b);
    for (int64_t h = 0; h < problem.dim("H"); ++h) {
      const Matrix<T> x = load<T>(head_of(problem.input("x"), b, h));
      store(rotate(m, x, for_a, for_b, problem.params.flag("interleaved")),
            head_of(outputs.at("out"), b, h));
    }
  }
}

}  // namespace attncheck::reference
