#include "selftest/faults/weighting.h"

#include <algorithm>
#include <cmath>

#include "core/weighting.h"
#include "selftest/faults/kernels.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

// The passes over one plain problem that is not packed, and has its pattern as `keep`.
class WeightedPasses {
 public:
  WeightedPasses(const Problem& problem, const Weighting& weighting, const Quirks& quirks)
      : problem_(problem), weighting_(weighting), quirks_(quirks) {}

  void forward(const TensorMap& outputs) const {
    for_each_head(problem_, quirks_, [&](int64_t b, int64_t h, SoftmaxHead head) {
      adjust(head);
      Matrix out(head.q.rows, head.v->cols);
      Matrix lse(head.q.rows, 1);
      for (int64_t query = 0; query < out.rows; ++query) {
        lse.at(query, 0) = attend_row(head, keep_.of(b, h), query, out.row(query));
      }
      store(outputs.at("out").select(0, b).select(0, h), out, quirks_);
      if (!is_sigmoid_) {
        store(outputs.at("lse").select(0, b).select(0, h),
              in_convention(lse, problem_.params, quirks_), quirks_);
      }
    });
  }

  void backward(TensorMap outputs) const {
    outputs.try_emplace("lse", Tensor::zeros(DType::f32, {problem_.dim("B"), problem_.dim("Hq"),
                                                          problem_.dim("Lq")}));
    add_softmax_gradients(problem_, outputs, quirks_,
                          [&](const BackwardPair& pair) { return differentiate(pair); });
  }

 private:
  // The weights before they are divided.
  struct RowWeights {
    std::vector<Term> terms;
    float divisor = 1;
    float lse = -INFINITY;
  };

  bool has(Misstep misstep) const { return weighting_.misstep == misstep; }

  void adjust(SoftmaxHead& head) const {
    if (quirks_.rounds_query) {
      head.q = mapped(std::move(head.q), [&](float x) { return quirks_.stored(x * head.scale); });
      head.scale = 1;
    }
    if (has(Misstep::bias_left_out)) {
      head.bias = {};
    }
  }

  float choose_gain() const {
    const auto rate = static_cast<float>(dropout_rate(problem_.params));
    switch (rate > 0 ? weighting_.misstep : Misstep::none) {
      case Misstep::no_gain:
        return 1;
      case Misstep::gain_twice:
        return 1 / (1 - rate) / (1 - rate);
      case Misstep::gain_to_first_order:
        return 1 + rate;
      case Misstep::gain_from_rate:
        return 1 / rate;
      default:
        return quirks_.intermediate(1 / (1 - rate));
    }
  }

  float sigmoid_of(float score) const {
    if (has(Misstep::exponential_overflows)) {
      return std::exp(score) / (1 + std::exp(score));
    }
    if (weighting_.by_tanh || has(Misstep::tanh_not_halved)) {
      const float tanh = std::tanh(has(Misstep::tanh_not_halved) ? score : score / 2);
      // f16 has the eleven bits of an approximate tanh.
      const bool is_approximate = quirks_.approximate_tanh && byte_size(quirks_.storage) == 2;
      return (1 + (is_approximate ? nearest_in(DType::f16, tanh) : tanh)) / 2;
    }
    const float clamped = has(Misstep::scores_clamped) ? std::clamp(score, -8.0F, 8.0F) : score;
    return 1 /
           (1 + (has(Misstep::base_2_without_log2e) ? std::exp2(-clamped) : std::exp(-clamped)));
  }

  RowWeights by_sigmoid(const SoftmaxHead& head, std::span<const ScoredKey> keys, float top) const {
    const float shift = has(Misstep::maximum_subtracted) ? top
                        : has(Misstep::length_bias_added)
                            ? std::log(static_cast<float>(head.v->rows))
                            : 0;
    RowWeights row;
    float total = 0;
    for (const ScoredKey& key : keys) {
      row.terms.push_back({sigmoid_of(key.score - shift), key.value});
      total += row.terms.back().weight;
    }
    row.divisor = has(Misstep::sigmoids_normalized) && total > 0 ? total : 1;
    return row;
  }

  RowWeights by_softmax(std::span<const ScoredKey> keys, std::span<const float> kept, float top,
                        float sink) const {
    RowWeights row;
    if (top == -INFINITY) {
      // Only a score that is NaN leaves no maximum, and then the row is NaN too.
      row.divisor = keys.empty() ? 1 : NAN;
      return row;
    }
    float total = std::exp(sink - top);
    float kept_total = total;
    for (size_t i = 0; i < keys.size(); ++i) {
      row.terms.push_back({std::exp(keys[i].score - top), keys[i].value});
      total += quirks_.summand(row.terms.back().weight);
      kept_total += kept[i] * row.terms.back().weight;
    }
    const bool drops_early = has(Misstep::dropped_before_normalizing) && kept_total > 0;
    row.divisor = drops_early ? kept_total : total;
    row.lse =
        top + std::log(has(Misstep::dropped_from_lse) && kept_total > 0 ? kept_total : row.divisor);
    return row;
  }

  // Returns the row's lse.
  float attend_row(const SoftmaxHead& head, const Plane& keep, int64_t query,
                   std::span<float> out) const {
    RowScores scores(head, query, quirks_);
    const std::span<const ScoredKey> keys = scores.score(scores.visited());
    std::vector<float> kept;
    for (const ScoredKey& key : keys) {
      kept.push_back(has(Misstep::output_dropped) ? 1 : keep.at_or(query, head.key_of(key), 1));
    }
    const float top = std::max(scores.tile_maximum(), head.sink);
    RowWeights row =
        is_sigmoid_ ? by_sigmoid(head, keys, top) : by_softmax(keys, kept, top, head.sink);
    for (size_t i = 0; i < row.terms.size(); ++i) {
      row.terms[i].weight = as_multiplied(row.terms[i].weight, row.divisor) * kept[i];
    }
    if (has(Misstep::hidden_keys_weigh_half)) {
      for (int64_t key = scores.visited().end; key < head.key_count; ++key) {
        row.terms.push_back({0.5F, head.v->row(key).data()});
      }
    }
    add_terms(out, row.terms, quirks_);
    for (int64_t c = 0; c < std::ssize(out); ++c) {
      const bool drops_it = has(Misstep::output_dropped) && !keys.empty();
      out[c] *= factor_left(row.divisor) * (drops_it ? keep.at_or(query, c % head.v->rows, 1) : 1);
    }
    return row.lse;
  }

  // A weight as it meets its value. An eager kernel stores it after each step.
  float as_multiplied(float weight, float divisor) const {
    if (quirks_.rounds_intermediates) {
      return quirks_.stored(quirks_.stored(weight / divisor) * gain_);
    }
    return quirks_.operand(weighting_.gain_first ? weight * gain_ : weight);
  }

  float factor_left(float divisor) const {
    if (quirks_.rounds_intermediates) {
      return std::isnan(divisor) ? divisor : 1;
    }
    return (weighting_.gain_first ? 1 : gain_) / divisor;
  }

  float sigmoid_slope(float score, float weight) const {
    if (has(Misstep::slope_overflows)) {
      return std::exp(-score) * weight * weight;
    }
    const float rounded = quirks_.operand(weight);
    return has(Misstep::slope_is_weight) ? rounded : rounded * (1 - rounded);
  }

  PairGradients differentiate(const BackwardPair& pair) const {
    const float kept = keep_.of(pair.b, pair.h).at_or(pair.query, pair.key, 1);
    const float gain = has(Misstep::backward_without_dropout) ? 1 : gain_;
    const float weight = is_sigmoid_ ? sigmoid_of(pair.score) : pair.weight;
    const float grad_weight = pair.grad_weight * (has(Misstep::grad_weight_undropped) ? 1 : kept) *
                              (has(Misstep::grad_weight_without_gain) ? 1 : gain);
    float mean = has(Misstep::mean_without_gain) ? pair.mean / gain : pair.mean;
    mean = is_sigmoid_ && !has(Misstep::mean_subtracted_from_sigmoid) ? 0 : mean;
    const float slope = is_sigmoid_ ? sigmoid_slope(pair.score, weight) : weight;
    return {.weight = weight * kept * (has(Misstep::grad_v_without_gain) ? 1 : gain),
            .grad_score = slope * (grad_weight - mean) *
                          (has(Misstep::dropped_scores_get_nothing) ? kept : 1)};
  }

  const Problem& problem_;
  const Weighting& weighting_;
  const Quirks& quirks_;
  bool is_sigmoid_ = has_sigmoid_weights(problem_.params);
  Planes keep_{problem_.find(kKeep)};
  float gain_ = choose_gain();
};

void run_weighting(const Problem& given, const TensorMap& outputs, const Weighting& weighting,
                   Quirks quirks) {
  const bool is_packed = given.find("cu_seqlens") != nullptr;
  if (given.storage == DType::f64) {
    throw Unsupported("it computes in f32");
  }
  if (is_packed && (outputs.contains("grad.sinks") || outputs.contains("grad.alibi_slopes"))) {
    throw Unsupported("it sums no gradient over packed sequences");
  }
  quirks.storage = given.storage;
  const Problem plain = given.is_presented ? validate(given.to_case()) : given;
  const int64_t page_size = given.is_presented ? given.dim("S") : INT64_MAX;
  const auto run_pass = [&](Problem problem, const Weighting& own) {
    if (dropout_rate(problem.params) > 0) {
      problem = with_pattern(problem, pattern_for(problem, own, page_size));
    }
    const auto pass = [&](const Problem& alone, const TensorMap& results, const Quirks& typed) {
      const WeightedPasses passes(alone, own, typed);
      alone.has_gradients() ? passes.backward(results) : passes.forward(results);
    };
    is_packed ? run_packed(pass, problem, outputs, quirks) : pass(problem, outputs, quirks);
  };
  Weighting in_forward = weighting;
  in_forward.misstep = is_in_backward(weighting.misstep) ? Misstep::none : weighting.misstep;
  run_pass(plain.forward(), in_forward);
  if (plain.has_gradients()) {
    run_pass(plain, weighting);
  }
}

}  // namespace

ImplementationPtr weighting_kernel(Traits traits, const Weighting& weighting, const Quirks& quirks,
                                   bool differentiates) {
  const KernelTable table = {{"softmax", [=](const Problem& problem, const TensorMap& outputs) {
                                run_weighting(problem, outputs, weighting, quirks);
                              }}};
  return make_implementation(std::move(traits), table, differentiates ? table : KernelTable());
}

}  // namespace attncheck::faults
