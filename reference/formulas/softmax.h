#pragma once

#include <algorithm>
#include <limits>
#include <optional>

#include "core/weighting.h"
#include "reference/formulas/common.h"
#include "reference/formulas/score_mod.h"
#include "reference/formulas/weighting.h"
#include "reference/selected_keys.h"

namespace attncheck::reference {

// Queries are taken this many at a time, so that memory grows with one length only.
inline constexpr int64_t kQueryBlock = 64;

// Which keys a query may see, apart from masks and bias.
struct KeyRule {
  int64_t keys;            // n
  int64_t first_position;  // of query 0
  bool causal;
  std::optional<int64_t> window_left = {};
  std::optional<int64_t> window_right = {};
  std::optional<int64_t> chunk = {};

  bool allows(int64_t i, int64_t j) const {
    const int64_t pos = first_position + i;
    return j < keys && (!causal || j <= pos) && (!window_left || j >= pos - *window_left) &&
           (!window_right || j <= pos + *window_right) &&
           (!chunk || (pos >= 0 && j / *chunk == pos / *chunk));
  }
};

// For queries [first, last) of one head. `mask` is that head's, or null.
inline Mask visible_keys(const KeyRule& rule, const Tensor* mask, int64_t first, int64_t last) {
  Mask visible = Mask::Constant(last - first, rule.keys, true);
  if (mask != nullptr) {
    visible = load<bool>(mask->slice(0, first, last).slice(1, 0, rule.keys));
  }
  for (int64_t i = first; i < last; ++i) {
    for (int64_t j = 0; j < rule.keys; ++j) {
      visible(i - first, j) = visible(i - first, j) && rule.allows(i, j);
    }
  }
  return visible;
}

inline void hide_unselected(const Problem& problem, int64_t b, int64_t h, Range queries,
                            Mask& visible) {
  const std::vector<uint8_t> selected = selected_keys(problem, b, h, queries);
  const int64_t keys = problem.dim("Lk");
  for (Index i = 0; i < visible.rows() && !selected.empty(); ++i) {
    for (Index j = 0; j < visible.cols(); ++j) {
      visible(i, j) = visible(i, j) && selected[i * keys + j] != 0;
    }
  }
}

// scale·q·k
template <class T>
Matrix<T> raw_scores(const Arithmetic<T>& m, const Matrix<T>& q, const Matrix<T>& k,
                     const T& scale) {
  return m.round(Role::score, project<T>(m, m.round(Role::query, q * scale), k));
}

// softcap·tanh(t/softcap)
template <class T>
Matrix<T> with_softcap(const Arithmetic<T>& m, Matrix<T> t, const T& softcap) {
  if (softcap == 0) {
    return t;
  }
  const auto squash = [](const T& x) { return bounded_tanh(x); };
  return m.round(Role::score, m.round(Role::tanh, each(m.step(t / softcap), squash)) * softcap);
}

template <class T>
Matrix<T> capped_scores(const Arithmetic<T>& m, const Matrix<T>& q, const Matrix<T>& k,
                        const T& scale, const T& softcap) {
  return with_softcap<T>(m, raw_scores(m, q, k, scale), softcap);
}

template <class T>
struct Normalized {
  Matrix<T> p;     // exp(s_j)/Z for the visible j, else 0
  Matrix<T> lse;   // ln Z
  Matrix<T> sums;  // of exp(s_j − the largest)
};

// 1. Weights that are made as exp(s − lse) are divided by this much too many, since lse is rounded.
template <class T>
T rounding_of_lse(const Arithmetic<T>& m, const T& lse) {
  if (!isfinite(lse)) {
    return T(1);
  }
  const T fixed = as_constant(lse);
  return exp(m.round(Role::accumulator, Matrix<T>::Constant(1, 1, fixed))(0, 0) - fixed);
}

// Z = Σ_visible exp(s_j) + exp(sink). Subtracting the maximum changes nothing but the range.
template <class T>
Normalized<T> normalize(const Arithmetic<T>& m, const Matrix<T>& s, const Mask& visible,
                        const T& sink = -std::numeric_limits<T>::infinity()) {
  Matrix<T> top = Matrix<T>::Constant(s.rows(), 1, sink);
  Matrix<T> terms = Matrix<T>::Zero(s.rows(), s.cols());
  for (Index i = 0; i < s.rows(); ++i) {
    for (Index j = 0; j < s.cols(); ++j) {
      top(i, 0) = visible(i, j) && s(i, j) > top(i, 0) ? s(i, j) : top(i, 0);
    }
    top(i, 0) = as_constant(top(i, 0));
    for (Index j = 0; j < s.cols(); ++j) {
      terms(i, j) = visible(i, j) ? T(exp(s(i, j) - top(i, 0))) : T(0);
    }
  }
  terms = m.step(m.round(Role::exp, terms));
  const Matrix<T> sums = m.row_sums(m.round(Role::summand, terms));
  Normalized<T> result{terms, Matrix<T>::Constant(s.rows(), 1, sink), sums};
  for (Index i = 0; i < s.rows(); ++i) {
    if (visible.row(i).any()) {
      const T z = sums(i, 0) + exp(sink - top(i, 0));
      result.lse(i, 0) = top(i, 0) + log(z);
      result.p.row(i) /= z * rounding_of_lse(m, result.lse(i, 0));
    }
  }
  result.p = m.step(result.p);
  return result;
}

inline KeyRule softmax_rule(const Problem& problem, int64_t b) {
  const Params& params = problem.params;
  const Tensor* kv_len = problem.find("kv_len");
  const int64_t n = kv_len ? static_cast<int64_t>(kv_len->at({b})) : problem.dim("Lk");
  const Origin queries = problem.origin("Lq");
  const int64_t corner = params.word("align") == "bottom_right" ? n - queries.whole : 0;
  return {n,
          corner + queries.first,
          params.flag("causal"),
          params.optional_integer("window_left"),
          params.optional_integer("window_right"),
          params.optional_integer("attention_chunk")};
}

// `mask` or `bias` for one head, as [queries, keys].
inline std::optional<Tensor> head_plane(const Problem& problem, const std::string& name,
                                        const Shape& full, int64_t b, int64_t h) {
  const Tensor* tensor = problem.find(name);
  return tensor ? std::optional(head_of(tensor->broadcast_to(full), b, h)) : std::nullopt;
}

template <class T>
T in_lse_convention(const T& lse, const Params& params) {
  if (lse == -std::numeric_limits<T>::infinity() && params.word("lse_empty") == "inf") {
    return -lse;
  }
  return params.word("lse_base") == "2" ? T(lse / log(T(2))) : lse;
}

// `k` and `v` are those of the head's group.
template <class T>
void softmax_head(const Arithmetic<T>& m, const Problem& problem, int64_t b, int64_t h,
                  const Matrix<T>& k, const Matrix<T>& v, const TensorMap& outputs) {
  const Params& params = problem.params;
  const KeyRule rule = softmax_rule(problem, b);
  const Matrix<T> q = load<T>(head_of(problem.input("q"), b, h));
  const Shape full = {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")};
  const auto mask = head_plane(problem, "mask", full, b, h);
  const auto bias = head_plane(problem, "bias", full, b, h);
  const T scale = problem.given.is_set("scale") ? T(params.real("scale")) : 1 / sqrt(T(q.cols()));
  const T lowest = -std::numeric_limits<T>::infinity();
  const Weights<T> options{problem};
  const T slope =
      options.has("alibi_slopes") ? options["alibi_slopes"](slope_row(problem, b), h) : T(0);
  const T sink = options.has("sinks") ? options["sinks"](0, h) : lowest;

  for (int64_t first = 0; first < q.rows(); first += kQueryBlock) {
    const int64_t last = std::min(first + kQueryBlock, q.rows());
    Mask visible = visible_keys(rule, mask ? &*mask : nullptr, first, last);
    hide_unselected(problem, b, h, {first, last}, visible);
    Matrix<T> s = raw_scores<T>(m, q.middleRows(first, last - first), k, scale);
    if (problem.mods.score) {
      modify_scores(*problem.mods.score, position_in_case(problem, b, h, first), s, visible);
    }
    s = with_softcap<T>(m, std::move(s), params.real("softcap"));
    const Matrix<T> added =
        bias ? load<T>(bias->slice(0, first, last)) : Matrix<T>::Zero(s.rows(), s.cols());
    for (Index i = 0; i < s.rows(); ++i) {
      const int64_t pos = rule.first_position + first + i;
      for (Index j = 0; j < s.cols(); ++j) {
        visible(i, j) = visible(i, j) && added(i, j) != lowest;
        s(i, j) += added(i, j) - slope * T(std::abs(pos - j));
      }
    }
    Matrix<T> p;
    if (has_sigmoid_weights(params)) {
      p = sigmoid_weights(m, s, visible);
    } else {
      Normalized<T> normalized = normalize(m, s, visible, sink);
      p = std::move(normalized.p);
      const Matrix<T> lse =
          params.flag("lse_sinks") ? normalized.lse : normalize(m, s, visible).lse;
      store(each(lse, [&](const T& x) { return in_lse_convention(x, params); }),
            head_of(outputs.at("lse"), b, h).slice(0, first, last));
    }
    if (const Tensor* keep = pattern_of(problem)) {
      p = after_dropout(m, p, load<bool>(head_of(*keep, b, h).slice(0, first, last)),
                        dropout_rate(params));
    }
    store(sum_over_visible(m, p, visible, v),
          head_of(outputs.at("out"), b, h).slice(0, first, last));
  }
}

template <class T>
void softmax(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("Hkv");
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    const int64_t keys = softmax_rule(problem, b).keys;
    Matrix<T> k;
    Matrix<T> v;
    for (int64_t h = 0; h < problem.dim("Hq"); ++h) {
      if (h == 0 || (heads.first + h) % group == 0) {
        const int64_t key_head = (heads.first + h) / group;
        k = load<T>(head_of(problem.input("k"), b, key_head).slice(0, 0, keys));
        v = load<T>(head_of(problem.input("v"), b, key_head).slice(0, 0, keys));
      }
      softmax_head(m, problem, b, h, k, v, outputs);
    }
  }
}

}  // namespace attncheck::reference
