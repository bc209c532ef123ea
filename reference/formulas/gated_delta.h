#pragma once

#include "reference/formulas/common.h"
#include "reference/head_groups.h"

namespace attncheck::reference {

// x / √(Σx² + 10⁻⁶), row by row. Kernels store the result, and their backward pass reads it so.
template <class T>
Matrix<T> unit_rows(const Arithmetic<T>& m, const Matrix<T>& x) {
  const T epsilon = one_over<T>(kInverseNormEpsilon);
  const Matrix<T> squares = m.row_sums(m.step(x.cwiseProduct(x)));
  const auto inverse_root = [&](const T& sum) { return T(1 / sqrt(sum + epsilon)); };
  const Matrix<T> factors = m.round(Role::operand, each(squares, inverse_root));
  return m.round(Role::operand, scale_rows(m.round(Role::operand, x), factors));
}

// What one state takes in, with a row per token.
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
  const auto directions = [&](const char* name, int64_t head) {
    const Matrix<T> rows = load<T>(head_of(problem.input(name), b, head));
    return problem.params.flag("qk_norm") ? unit_rows(m, rows) : rows;
  };
  const DeltaHeads heads = delta_heads_of(problem, h);
  const DeltaTokens<T> tokens{directions("k", heads.key), *per_token("v"), per_token("log_decay"),
                              per_token("beta")};
  const T scale = problem.given.is_set("scale") ? T(problem.params.real("scale")) : 1 / sqrt(T(d));
  std::vector<Matrix<T>> queries;
  for (int64_t reader = heads.queries.begin; reader < heads.queries.end; ++reader) {
    queries.push_back(m.round(Role::query, directions("q", reader) * scale));
  }

  const Matrix<T> start = per_token("state_s").value_or(Matrix<T>::Zero(d, tokens.v.cols()));
  std::vector<Matrix<T>> outs(queries.size(), tokens.v);
  const Matrix<T> s = scan(m, tokens, queries, start, outs);
  for (int64_t i = 0; i < heads.queries.size(); ++i) {
    store(outs[i], head_of(outputs.at("out"), b, heads.first_out + i));
  }
  store(s, head_of(outputs.at("final_s"), b, h));
}

template <class T, auto scan = scan_by_token<T>>
void gated_delta(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    for (int64_t h = 0; h < problem.dim(state_heads(problem)); ++h) {
      gated_delta_head<T, scan>(m, problem, b, h, outputs);
    }
  }
}

}  // namespace attncheck::reference
