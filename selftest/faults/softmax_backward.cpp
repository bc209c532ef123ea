// Softmax's backward pass in the manner of a flash kernel: the weights come from `lse`, and the
// mean of their gradients from the rounded `out`.
#include <algorithm>
#include <atomic>
#include <numbers>
#include <utility>

#include "selftest/faults/kernels.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// The gradient of an input, summed in f32. Empty if the case lacks the input.
Matrix sums_for(const Problem& problem, const char* input) {
  const Tensor* tensor = problem.find(input);
  return tensor == nullptr ? Matrix() : Matrix(1, tensor->size());
}

Matrix upstream(const Problem& problem, const Quirks& quirks) {
  const Tensor& grad_out = problem.input(kGradOut);
  const bool swapped = grad_out.swap_axes(1, 2).is_contiguous();
  return load_operand(
      swapped && quirks.has(grad_out_strides_ignored) ? grad_out.swap_axes(1, 2) : grad_out,
      quirks);
}

class SoftmaxBackward {
 public:
  SoftmaxBackward(const Problem& problem, const TensorMap& outputs, const Quirks& quirks,
                  const PairRule& rule)
      : problem_(problem), outputs_(outputs), quirks_(quirks), rule_(rule) {}

  void add_head(int64_t b, int64_t h, SoftmaxHead head) {
    change_view(head);
    const int64_t group = problem_.dim("Hq") / problem_.dim("Hkv");
    if (h % group == 0 || quirks_.has(group_not_summed)) {
      grad_k_ = Matrix(head.v->rows, head.q.cols);
      grad_v_ = Matrix(head.v->rows, head.v->cols);
    }
    if (std::exchange(v_, head.v) != head.v) {
      k_ = head.k_transposed->transposed();
      v_transposed_ = head.v->transposed();
    }
    Matrix grad_q(head.q.rows, head.q.cols);
    for (int64_t i = 0; i < head.q.rows; ++i) {
      add_row(head, {b, h, i, (b * problem_.dim("Hq") + h) * head.q.rows + i}, grad_q.row(i));
      if (quirks_.has(grad_v_summed_in_storage_type) && (i + 1) % quirks_.tile_keys == 0) {
        round_to_storage(grad_v_.values);
      }
    }
    const auto scaled = [&](float x) { return x * head.scale; };
    store(own("grad.q", b, h), mapped(grad_q, scaled), quirks_);
    const int64_t written = quirks_.has(padding_gradients_unwritten) ? head.key_count : k_.rows;
    const Matrix grad_k = quirks_.has(grad_k_unscaled) ? grad_k_ : mapped(grad_k_, scaled);
    store(own("grad.k", b, h / group).slice(0, 0, written), grad_k.row_block(0, written), quirks_);
    store(own("grad.v", b, h / group), grad_v_, quirks_);
  }

  void write_options() const {
    const auto write = [&](const char* name, const Matrix& sums) {
      if (outputs_.contains(name)) {
        outputs_.at(name).assign(sums.values);
      }
    };
    write("grad.bias", grad_bias_);
    write("grad.sinks", grad_sinks_);
    write("grad.alibi_slopes", grad_slopes_);
  }

 private:
  struct Row {
    int64_t b;
    int64_t h;
    int64_t query;
    int64_t index;  // among all rows
  };

  Tensor own(const char* name, int64_t b, int64_t h) const {
    return outputs_.at(name).select(0, b).select(0, h);
  }

  // What the backward pass takes the options to be.
  void change_view(SoftmaxHead& head) const {
    head.causal = head.causal && !quirks_.has(backward_not_causal);
    head.first_position = quirks_.has(backward_top_left) ? 0 : head.first_position;
    head.key_count = quirks_.has(backward_ignores_kv_len) ? head.v->rows : head.key_count;
    head.slope = quirks_.has(backward_without_alibi) ? 0 : head.slope;
    if (quirks_.has(backward_window_too_narrow) && head.window_left > 0) {
      --*head.window_left;
    }
  }

  float natural_lse(int64_t index) const {
    const bool base_2 =
        problem_.params.word("lse_base") == "2" && !quirks_.has(backward_misreads_lse_base);
    const float lse = lse_.values[index] * (base_2 ? std::numbers::ln2_v<float> : 1);
    return quirks_.has(backward_lse_in_storage_type) ? quirks_.stored(lse) : lse;
  }

  float mean_of(int64_t index) const {
    const int64_t channels =
        quirks_.has(mean_of_first_channels) ? std::min<int64_t>(out_.cols, 64) : out_.cols;
    float mean = 0;
    for (int64_t c = 0; c < channels && !quirks_.has(mean_dropped); ++c) {
      mean += quirks_.intermediate(out_.at(index, c) * grad_out_.at(index, c));
    }
    return quirks_.intermediate(mean);
  }

  // Whether a row adds to the gradients of a key.
  bool reaches_key(const SoftmaxHead& head, int64_t query, int64_t key) const {
    const int64_t tile = quirks_.tile_keys;
    if (quirks_.has(last_query_tile_dropped)) {
      return head.q.rows <= tile || query < head.q.rows / tile * tile;
    }
    const bool late_corner =
        head.causal && key >= 256 && key == head.first_position + query && key % tile == 0;
    return !(quirks_.has(late_diagonal_skipped) && late_corner);
  }

  PairGradients differentiate(const BackwardPair& pair) const {
    if (rule_) {
      return rule_(pair);
    }
    return {pair.weight, quirks_.intermediate(pair.weight * (pair.grad_weight - pair.mean))};
  }

  void add_row(const SoftmaxHead& head, const Row& row, std::span<float> grad_q) {
    RowScores scores(head, row.query, quirks_);
    const KeyRange band = scores.visited();
    const std::span<const ScoredKey> keys = scores.score(band);
    const std::span<const float> grad_out = grad_out_.row(row.index);
    std::vector<float> grad_weights(band.end - band.begin);
    add_product(grad_weights, grad_out, v_transposed_, band.begin, quirks_);
    const float lse = natural_lse(row.index);
    const float mean = mean_of(row.index);
    std::vector<Term> terms;
    terms.reserve(keys.size());
    for (const ScoredKey& scored : keys) {
      const int64_t key = head.key_of(scored);
      const auto [weight, grad_score] =
          differentiate({row.b, row.h, row.query, key, scored.score,
                         quirks_.intermediate(std::exp(std::min(scored.score - lse, 0.0F))),
                         quirks_.intermediate(grad_weights[key - band.begin]), mean});
      add_to_options(head, row, key, grad_score);
      const float capped = head.softcap > 0 && !quirks_.has(cap_slope_dropped)
                               ? scores.capped_score(key - band.begin) / head.softcap
                               : 0;
      const float grad_product = quirks_.operand(grad_score * (1 - capped * capped));
      terms.push_back({grad_product, k_.row(key).data()});
      if (reaches_key(head, row.query, key)) {
        add_terms(grad_k_.row(key), {{{grad_product, head.q.row(row.query).data()}}}, quirks_);
        add_terms(grad_v_.row(key), {{{quirks_.operand(weight), grad_out.data()}}}, quirks_);
      }
    }
    sum_grad_q(head, terms, grad_q);
    if (!keys.empty() && !grad_sinks_.values.empty() && !quirks_.has(sink_gradient_dropped)) {
      grad_sinks_.values[row.h] -= std::exp(head.sink - lse) * mean;
    }
  }

  void sum_grad_q(const SoftmaxHead& head, std::vector<Term>& terms,
                  std::span<float> grad_q) const {
    if (quirks_.has(grad_q_order_varies) && !terms.empty()) {
      std::rotate(terms.begin(), terms.begin() + run_ % std::ssize(terms), terms.end());
    }
    if (quirks_.has(padding_keys_times_zero) && head.key_count < k_.rows) {
      terms.push_back({0, k_.row(k_.rows - 1).data()});
    }
    if (quirks_.has(backward_empty_row_nan) && terms.empty() && k_.rows > 0 &&
        head.sink == -INFINITY) {
      terms.push_back({NAN, k_.row(0).data()});
    }
    std::span<const Term> rest = terms;
    while (quirks_.has(grad_q_summed_in_storage_type) && std::ssize(rest) > quirks_.tile_keys) {
      add_terms(grad_q, rest.first(quirks_.tile_keys), quirks_);
      round_to_storage(grad_q);
      rest = rest.subspan(quirks_.tile_keys);
    }
    add_terms(grad_q, rest, quirks_);
  }

  void round_to_storage(std::span<float> sums) const {
    std::ranges::transform(sums, sums.begin(), [&](float x) { return quirks_.stored(x); });
  }

  void add_to_options(const SoftmaxHead& head, const Row& row, int64_t key, float grad_score) {
    if (!grad_slopes_.values.empty()) {
      grad_slopes_.values[row.h] -= grad_score * std::abs(head.first_position + row.query - key);
    }
    if (!grad_bias_.values.empty()) {
      const Plane plane = bias_.of(row.b, row.h);
      float& sum = grad_bias_.values[plane.data - bias_.of(0, 0).data +
                                     row.query * plane.row_stride + key * plane.col_stride];
      sum = quirks_.has(bias_gradient_overwritten) ? grad_score : sum + grad_score;
    }
  }

  static inline std::atomic<int64_t> runs = 0;

  const Problem& problem_;
  const TensorMap& outputs_;
  const Quirks& quirks_;
  const PairRule& rule_;
  int64_t run_ = runs++;
  Matrix grad_out_ = upstream(problem_, quirks_);
  Matrix out_{outputs_.at("out")};
  Matrix lse_{outputs_.at("lse").reshape({outputs_.at("lse").size(), 1})};
  Planes bias_{problem_.find("bias")};
  Matrix grad_bias_ = sums_for(problem_, "bias");
  Matrix grad_sinks_ = sums_for(problem_, "sinks");
  Matrix grad_slopes_ = sums_for(problem_, "alibi_slopes");
  SharedMatrix v_;  // of the key head that the next two belong to
  Matrix k_;
  Matrix v_transposed_;
  Matrix grad_k_;
  Matrix grad_v_;
};

}  // namespace

void run_softmax_backward(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  run_softmax(problem, outputs, quirks);
  add_softmax_gradients(problem, outputs, quirks);
}

void add_softmax_gradients(const Problem& problem, const TensorMap& outputs, const Quirks& quirks,
                           const PairRule& rule) {
  SoftmaxBackward backward(problem, outputs, quirks, rule);
  for_each_head(problem, quirks, [&](int64_t b, int64_t h, SoftmaxHead head) {
    backward.add_head(b, h, std::move(head));
  });
  backward.write_options();
}

}  // namespace attncheck::faults
