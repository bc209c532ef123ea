#pragma once

#include "reference/formulas/common.h"

namespace attncheck::reference {

template <class T>
struct LinearOptions {
  T offset = 0;
  bool identity_features = false;
  T scale = 1;
  bool causal = true;
  std::string normalize = "guard";
  T epsilon = 0;
};

template <class T>
struct LinearState {
  Matrix<T> s;  // [D, Dv]
  Matrix<T> z;  // [1, D]
};

// φ(x + offset)
template <class T>
Matrix<T> features(const Arithmetic<T>& m, const Matrix<T>& x, const LinearOptions<T>& options) {
  const Matrix<T> shifted =
      m.step(each(x, [&](const T& value) { return T(value + options.offset); }));
  return options.identity_features ? shifted : m.step(each(shifted, elu1<T>));
}

template <class T>
Matrix<T> divide(const Arithmetic<T>& m, const Matrix<T>& num, const T& den,
                 const LinearOptions<T>& options) {
  if (options.normalize == "none") {
    return num;
  }
  if (options.normalize == "epsilon") {
    return m.step(num / T(den + options.epsilon));
  }
  const T margin = abs(den) - one_over<T>(1e10);
  if (margin <= 0) {
    return Matrix<T>::Constant(1, num.cols(), m.guard(margin, 0));
  }
  return m.step(num / m.guard(margin, den + one_over<T>(1e20)));
}

// One head. `state` goes from the initial state to the final one.
template <class T>
Matrix<T> linear_head(const Arithmetic<T>& m, const Matrix<T>& q, const Matrix<T>& k,
                      const Matrix<T>& v, const LinearOptions<T>& options, LinearState<T>& state) {
  const Matrix<T> a = m.round(Role::query, features(m, q, options) * options.scale);
  const Matrix<T> b = features(m, k, options);
  const auto absorb = [&](Index t) {
    state.s = m.advance(state.s + m.product(b.row(t).transpose(), v.row(t)));
    state.z = m.advance(state.z + m.round(Role::operand, b.row(t)));
  };
  for (Index t = 0; !options.causal && t < k.rows(); ++t) {
    absorb(t);
  }
  Matrix<T> out(q.rows(), v.cols());
  for (Index t = 0; t < q.rows(); ++t) {
    if (options.causal) {
      absorb(t);
    }
    const Matrix<T> num = m.product(a.row(t), state.s);
    const T den = m.product(a.row(t), state.z.transpose())(0, 0);
    out.row(t) = divide(m, num, den, options);
  }
  return out;
}

// `pick` selects one head's part of a state tensor.
template <class T, class Pick>
LinearState<T> initial_state(const Problem& problem, Index d, Index dv, Pick pick) {
  LinearState<T> state{Matrix<T>::Zero(d, dv), Matrix<T>::Zero(1, d)};
  if (const Tensor* s = problem.find("state_s")) {
    state.s = load<T>(pick(*s));
  }
  if (const Tensor* z = problem.find("state_z")) {
    state.z = load<T>(pick(*z));
  }
  return state;
}

template <class T>
void linear(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Params& params = problem.params;
  const LinearOptions<T> options{.offset = params.real("offset"),
                                 .identity_features = params.word("feature_map") == "identity",
                                 .scale = params.real("scale"),
                                 .causal = params.flag("causal"),
                                 .normalize = params.word("normalize"),
                                 .epsilon = params.real("epsilon")};
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    for (int64_t h = 0; h < problem.dim("H"); ++h) {
      const auto head = [&](const Tensor& tensor) { return head_of(tensor, b, h); };
      const auto input = [&](const char* name) { return load<T>(head(problem.input(name))); };
      LinearState<T> state = initial_state<T>(problem, problem.dim("D"), problem.dim("Dv"), head);
      const Matrix<T> out = linear_head(m, input("q"), input("k"), input("v"), options, state);
      store(out, head(outputs.at("out")));
      store(state.s, head(outputs.at("final_s")));
      store(state.z, head(outputs.at("final_z")));
    }
  }
}

}  // namespace attncheck::reference
