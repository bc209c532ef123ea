#pragma once

#include "reference/formulas/linear.h"
#include "reference/formulas/softmax.h"

namespace attncheck::reference {

// ω_n: as given, or ((1+√5)/2)^(−2n)
template <class T>
Matrix<T> level_offsets(const Arithmetic<T>& m, const Weights<T>& weights, Index levels) {
  if (weights.has("level_offsets")) {
    return weights["level_offsets"];
  }
  const T golden_ratio = (1 + sqrt(T(5))) / 2;
  Matrix<T> offsets = Matrix<T>::Ones(1, levels);
  for (Index n = 1; n < levels; ++n) {
    offsets(0, n) = offsets(0, n - 1) / (golden_ratio * golden_ratio);
  }
  return m.step(offsets);
}

// One sequence. `states` holds one per level and head, or none to start from zero.
template <class T>
Matrix<T> fractal_sequence(const Arithmetic<T>& m, const Matrix<T>& x, const Weights<T>& weights,
                           Index heads, std::vector<LinearState<T>>& states) {
  const Index channels = x.cols();
  const Index d = channels / heads;
  const Matrix<T> w_qkv = weights["w_qkv"];
  const Matrix<T> b_qkv = weights["b_qkv"];
  const auto projection = [&](Index which) {
    const Matrix<T> product = m.product(x, w_qkv.middleRows(which * channels, channels));
    return m.round(Role::summand, add_to_rows<T>(m, product, b_qkv.row(which)));
  };
  const Matrix<T> q = projection(0);
  const Matrix<T> k = projection(1);
  const Matrix<T> v = projection(2);

  const Matrix<T> logits = weights["level_logits"];
  const Index levels = logits.cols();
  const Matrix<T> shares = normalize(m, logits, Mask::Constant(1, levels, true)).p;
  const Matrix<T> offsets = level_offsets(m, weights, levels);
  states.resize(levels * heads, {Matrix<T>::Zero(d, d), Matrix<T>::Zero(1, d)});

  Matrix<T> y = Matrix<T>::Zero(x.rows(), channels);
  for (Index n = 0; n < levels; ++n) {
    Matrix<T> level(x.rows(), channels);
    for (Index h = 0; h < heads; ++h) {
      level.middleCols(h * d, d) =
          linear_head<T>(m, q.middleCols(h * d, d), k.middleCols(h * d, d), v.middleCols(h * d, d),
                         {.offset = offsets(0, n)}, states[n * heads + h]);
    }
    y = m.step(y + m.step(level * shares(0, n)));
  }
  return add_to_rows(m, m.product(y, weights["w_out"]), weights["b_out"]);
}

template <class T>
void fractal(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const int64_t heads = problem.dim("H");
  const int64_t d = problem.dim("D");
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    const auto part = [&](const Tensor& state, int64_t i) {
      return head_of(state.select(0, b), i / heads, i % heads);
    };
    std::vector<LinearState<T>> states;
    states.reserve(problem.dim("N") * heads);
    for (int64_t i = 0; i < problem.dim("N") * heads; ++i) {
      states.push_back(
          initial_state<T>(problem, d, d, [&](const Tensor& s) { return part(s, i); }));
    }
    const Matrix<T> x = load<T>(problem.input("x").select(0, b));
    store(fractal_sequence<T>(m, x, {problem}, heads, states), outputs.at("out").select(0, b));
    for (int64_t i = 0; i < std::ssize(states); ++i) {
      store(states[i].s, part(outputs.at("final_s"), i));
      store(states[i].z, part(outputs.at("final_z"), i));
    }
  }
}

}  // namespace attncheck::reference
