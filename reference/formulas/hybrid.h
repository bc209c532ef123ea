#pragma once

#include "reference/formulas/rope.h"
#include "reference/formulas/softmax.h"

namespace attncheck::reference {

// One head's mask, and its keys and values: the past before a call, the present after it.
template <class T>
struct HeadContext {
  Matrix<T> k;
  Matrix<T> v;
  std::optional<Tensor> mask = {};
};

template <class T>
void append_rows(Matrix<T>& matrix, const Matrix<T>& rows) {
  matrix.conservativeResize(matrix.rows() + rows.rows(), rows.cols());
  matrix.bottomRows(rows.rows()) = rows;
}

// Σ w_j·v_j / (Σ w_j + 1e-6) over the keys in scope, with w_j = φ(q)·φ(k_j)
template <class T>
Matrix<T> linear_path(const Arithmetic<T>& m, const Matrix<T>& phi_q, const Matrix<T>& phi_k,
                      const Matrix<T>& v, const Mask& scope) {
  const Matrix<T> w = scope.select(project(m, phi_q, phi_k), T(0));
  const T epsilon = one_over<T>(1e6);
  const auto inverse = [&](const T& sum) { return T(1 / (sum + epsilon)); };
  const Matrix<T> factors = m.step(each(m.row_sums(m.round(Role::summand, w)), inverse));
  return m.step(scale_rows(sum_over_visible(m, w, scope, v), factors));
}

// α·softmax path + (1−α)·linear path, for one head. `alpha` is a column.
template <class T>
Matrix<T> hybrid_head(const Arithmetic<T>& m, const Matrix<T>& q, const Matrix<T>& alpha,
                      const HeadContext<T>& head, const Params& params) {
  const KeyRule rule{head.k.rows(), head.k.rows() - q.rows(), params.flag("causal")};
  const bool sees_all = params.word("linear_scope") == "all";
  const T scale = 1 / sqrt(T(q.cols()));
  const Matrix<T> phi_q = m.step(each(q, elu1<T>));
  const Matrix<T> phi_k = m.step(each(head.k, elu1<T>));
  Matrix<T> by_softmax(q.rows(), q.cols());
  Matrix<T> by_linear(q.rows(), q.cols());
  for (Index first = 0; first < q.rows(); first += kQueryBlock) {
    const Index count = std::min(kQueryBlock, q.rows() - first);
    const Mask visible =
        visible_keys(rule, head.mask ? &*head.mask : nullptr, first, first + count);
    const Mask scope = sees_all ? Mask::Constant(count, rule.keys, true) : visible;
    const Matrix<T> s =
        capped_scores<T>(m, q.middleRows(first, count), head.k, scale, params.real("softcap"));
    const auto [p, lse, sums] = normalize(m, s, visible);
    by_softmax.middleRows(first, count) =
        m.attended(m.round(Role::values, sum_over_visible(m, p, visible, head.v)), lse, sums);
    by_linear.middleRows(first, count) =
        linear_path<T>(m, phi_q.middleRows(first, count), phi_k, head.v, scope);
  }
  const Matrix<T> rest = m.step(each(alpha, [](const T& a) { return T(1 - a); }));
  return m.step(m.step(scale_rows(by_softmax, alpha)) + m.step(scale_rows(by_linear, rest)));
}

// One sequence. `heads` holds one context per head, or none for no mask and no past.
template <class T>
Matrix<T> hybrid_sequence(const Arithmetic<T>& m, const Matrix<T>& x, const Weights<T>& weights,
                          const Params& params, std::vector<HeadContext<T>>& heads) {
  const Matrix<T> routed = add_to_rows(m, project(m, x, weights["alpha_router.0.weight"]),
                                       weights["alpha_router.0.bias"]);
  const Matrix<T> alpha = m.step(each(routed, [](const T& logit) { return T(sigmoid(logit)); }));
  const Index d = x.cols() / alpha.cols();
  heads.resize(alpha.cols(), {Matrix<T>(0, d), Matrix<T>(0, d)});
  const Matrix<T> q = m.round(Role::summand, project(m, x, weights["q_proj.weight"]));
  const Matrix<T> k = m.round(Role::summand, project(m, x, weights["k_proj.weight"]));
  const Matrix<T> v = project(m, x, weights["v_proj.weight"]);
  const Matrix<T> positions = consecutive_positions<T>(heads[0].k.rows(), x.rows());
  const Rotation<T> angles = rotation<T>(m, positions, params.real("rope_base"), d);

  Matrix<T> y(x.rows(), x.cols());
  for (Index h = 0; h < alpha.cols(); ++h) {
    const auto rotated = [&](const Matrix<T>& all) {
      const Matrix<T> own = all.middleCols(h * d, d);
      return m.round(Role::operand, rotate(m, own, angles, /*interleaved=*/false));
    };
    append_rows(heads[h].k, rotated(k));
    append_rows<T>(heads[h].v, v.middleCols(h * d, d));
    y.middleCols(h * d, d) = hybrid_head<T>(m, rotated(q), alpha.col(h), heads[h], params);
  }
  return project(m, y, weights["o_proj.weight"]);
}

// Calls layer(x, heads) on each batch item, and stores `out`, `present_k` and `present_v`.
template <class T, class Layer>
void for_each_sequence(const Problem& problem, const TensorMap& outputs, Layer layer) {
  const Shape scores = {problem.dim("B"), problem.dim("H"), problem.dim("L"), problem.dim("P+L")};
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    std::vector<HeadContext<T>> heads;
    for (int64_t h = 0; h < problem.dim("H"); ++h) {
      const auto past = [&](const char* name) {
        const Tensor* tensor = problem.find(name);
        return tensor ? load<T>(head_of(*tensor, b, h)) : Matrix<T>(0, problem.dim("D"));
      };
      heads.push_back({past("past_k"), past("past_v"), head_plane(problem, "mask", scores, b, h)});
    }
    const Matrix<T> x = load<T>(problem.input("x").select(0, b));
    store<T>(layer(x, heads), outputs.at("out").select(0, b));
    for (int64_t h = 0; h < problem.dim("H"); ++h) {
      store(heads[h].k, head_of(outputs.at("present_k"), b, h));
      store(heads[h].v, head_of(outputs.at("present_v"), b, h));
    }
  }
}

template <class T>
void hybrid(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  for_each_sequence<T>(problem, outputs, [&](const Matrix<T>& x, auto& heads) {
    return hybrid_sequence<T>(m, x, {problem}, problem.params, heads);
  });
}

}  // namespace attncheck::reference
