#pragma once

#include "reference/formulas/common.h"
#include "reference/head_groups.h"

namespace attncheck::reference {

// What one key head's state takes in, with a row per token.
template <class T>
struct DeltaTokens {
  Matrix<T> k;
  Matrix<T> v;
  std::optional<Matrix<T>> log_decay;  // one column, or one per channel of k
  std::optional<Matrix<T>> beta;       // one column
};

// The state after token t, from the one before it.
template <class T>
Matrix<T> delta_step(const Arithmetic<T>& m, const DeltaTokens<T>& tokens, Index t, Matrix<T> s) {
  if (tokens.log_decay) {
    const Matrix<T> logs = tokens.log_decay->row(t).transpose();
    const Matrix<T> decay = m.step(each(logs, [](const T& x) { return T(exp(x)); }));
    for (Index c = 0; c < s.rows(); ++c) {
      s.row(c) *= decay(decay.rows() == 1 ? 0 : c, 0);
    }
  }
  const Matrix<T> k = tokens.k.row(t);
  Matrix<T> u = tokens.v.row(t);
  if (tokens.beta) {
    u = m.step(m.step(u - m.product(k, s)) * (*tokens.beta)(t, 0));
  }
  return m.advance(s + m.product(k.transpose(), u));
}

// Fills an output for each of the queries, and returns the last state.
template <class T>
Matrix<T> scan_by_token(const Arithmetic<T>& m, const DeltaTokens<T>& tokens,
                        const std::vector<Matrix<T>>& queries, Matrix<T> s,
                        std::vector<Matrix<T>>& outs) {
  for (Index t = 0; t < tokens.k.rows(); ++t) {
    s = delta_step(m, tokens, t, std::move(s));
    for (size_t i = 0; i < queries.size(); ++i) {
      outs[i].row(t) = m.product(queries[i].row(t), s);
    }
  }
  return s;
}

template <class T, auto scan>
void gated_delta_head(const Arithmetic<T>& m, const Problem& problem, int64_t b, int64_t h,
                      const TensorMap& outputs) {
  const Index d = problem.dim("D");
  const auto per_token = [&](const char* name) -> std::optional<Matrix<T>> {
    if (problem.find(name) == nullptr) {
      return std::nullopt;
    }
    const Matrix<T> values = load<T>(head_of(problem.input(name), b, h));
    return problem.input(name).rank() == 3 ? Matrix<T>(values.transpose()) : values;
  };
  const DeltaTokens<T> tokens{*per_token("k"), *per_token("v"), per_token("log_decay"),
                              per_token("beta")};
  const T scale = problem.given.is_set("scale") ? T(problem.params.real("scale")) : 1 / sqrt(T(d));
  const Range readers = query_heads_of(problem, h);
  std::vector<Matrix<T>> queries;
  for (int64_t reader = readers.begin; reader < readers.end; ++reader) {
    const Matrix<T> q = load<T>(head_of(problem.input("q"), b, reader));
    queries.push_back(m.round(Role::query, q * scale));
  }

  const Matrix<T> start = per_token("state_s").value_or(Matrix<T>::Zero(d, tokens.v.cols()));
  std::vector<Matrix<T>> outs(queries.size(), tokens.v);
  const Matrix<T> s = scan(m, tokens, queries, start, outs);
  for (int64_t i = 0; i < readers.size(); ++i) {
    store(outs[i], head_of(outputs.at("out"), b, readers.begin + i));
  }
  store(s, head_of(outputs.at("final_s"), b, h));
}

template <class T, auto scan = scan_by_token<T>>
void gated_delta(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    for (int64_t h = 0; h < problem.dim("H"); ++h) {
      gated_delta_head<T, scan>(m, problem, b, h, outputs);
    }
  }
}

}  // namespace attncheck::reference
