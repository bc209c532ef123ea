#include <map>
#include <string>

#include "core/parallel.h"
#include "reference/budgets/softmax_gradient_row.h"
#include "reference/gpu/sweeps.h"

namespace attncheck::reference::gpu {
namespace {

// All is in f64: a gradient's terms have no common scale, as weights do.
class BackwardPasses {
 public:
  explicit BackwardPasses(Sweep& sweep) : sweep_(sweep) {
    for (const TensorSpec& spec : problem_.output_specs) {
      if (is_gradient(spec.name)) {
        last_sums_[spec.name] = last_sum_of(model_, spec, sweep.traits.outputs[spec.name]);
      }
    }
  }

  void run() const {
    for (const Pass& heads : layout_.by_heads(largest_)) {
      sweep_.pack(heads, By::key, "k", k_, key_sizes_);
      sweep_.pack(heads, By::key, "v", v_);
      clear(grad_k_);
      clear(grad_v_);
      for (const Pass& pass : Layout::by_rows(heads, largest_)) {
        stop_if_cancelled();
        differentiate(pass);
        add_to_keys(pass, d_, factors_.dt, q_, grad_k_);
        add_to_keys(pass, dv_, factors_.p, grad_out_, grad_v_);
        finish_grad_q(pass);
      }
      sweep_.device.launch(finishing(heads, By::key, "k", grad_k_));
      sweep_.device.launch(finishing(heads, By::key, "v", grad_v_));
    }
    for (const char* option : {"bias", "sinks", "alibi_slopes"}) {
      if (gradient(option).exists()) {
        sweep_.device.launch(FinishOption{last_sum(option), gradient(option), sweep_.findings});
      }
    }
  }

 private:
  ScratchBytes scratch_bytes() const {
    constexpr int64_t kWide = sizeof(double);
    return {.per_pair = 10 * kWide + 1,
            .per_row = (8 * d_ + 3 * dv_ + 2) * kWide,
            .per_key = (7 * (d_ + dv_) + 1) * kWide};
  }

  GradientFactors take_factors() {
    const Sums more = memory_.sums(pairs_);
    return {.p = {raw_.values, raw_.sizes, raw_.squares, raw_.values},
            .dt = {dp_.values, dp_.sizes, dp_.squares, more.values},
            .by_delta = more.errors,
            .errors_beside_delta = more.variances,
            .variances_beside_delta = more.sizes};
  }

  Output gradient(const char* input) const {
    const auto found = sweep_.outputs.find(gradient_of(input));
    return found == sweep_.outputs.end() ? Output() : found->second;
  }

  LastSum last_sum(const char* input) const { return last_sums_.at(gradient_of(input)); }

  void clear(const Sums& sums) const {
    for (const Numbers& part : {sums.values, sums.errors, sums.variances, sums.sizes}) {
      memory_.clear(part.wide);
    }
  }

  void differentiate(const Pass& pass) const {
    const Masking masking = layout_.masking();
    sweep_.pack(pass, By::query, "q", q_);
    sweep_.pack(pass, By::query, kGradOut, grad_out_);
    sweep_.device.launch(MarkVisible{pass, masking, visible_, sweep_.findings});
    sweep_.multiply_rows(pass, d_, q_, k_, raw_);
    sweep_.multiply_rows(pass, dv_, grad_out_, v_, dp_);
    sweep_.device.launch(Differentiate{.scores = {pass, masking, visible_, key_sizes_, raw_},
                                       .model = model_,
                                       .empty_rows = sweep_.empty_rows(),
                                       .queries = static_cast<double>(layout_.whole().rows),
                                       .dp = dp_,
                                       .grad_out = grad_out_.values.wide,
                                       .out = sweep_.outputs.at("out"),
                                       .factors = factors_,
                                       .deltas = deltas_,
                                       .grad_bias = gradient("bias"),
                                       .grad_slopes = gradient("alibi_slopes"),
                                       .grad_sinks = gradient("sinks"),
                                       .findings = sweep_.findings});
  }

  void add_to_keys(const Pass& pass, int64_t channels, const Sums& factors, const Moments& rows,
                   const Sums& sums) const {
    sweep_.multiply(pass, SumOver::queries, channels,
                    {{factors.values, rows.values, sums.values},
                     {factors.sizes, rows.sizes, sums.sizes},
                     {factors.errors, rows.sizes, sums.errors},
                     {factors.variances, rows.squares, sums.variances}});
  }

  void finish_grad_q(const Pass& pass) const {
    sweep_.multiply(pass, SumOver::keys, d_,
                    {{factors_.dt.values, k_.values, grad_q_.values},
                     {factors_.dt.sizes, k_.sizes, grad_q_.sizes},
                     {factors_.errors_beside_delta, k_.sizes, grad_q_.errors},
                     {factors_.variances_beside_delta, k_.squares, grad_q_.variances},
                     {factors_.by_delta, k_.values, mean_keys_}});
    FinishGradient finish = finishing(pass, By::query, "q", grad_q_);
    finish.scale = model_.scale;
    finish.mean_keys = mean_keys_.wide;
    finish.deltas = deltas_;
    sweep_.device.launch(finish);
  }

  FinishGradient finishing(const Pass& pass, By by, const char* input, const Sums& sums) const {
    return {pass, by, sums, last_sum(input), gradient(input), sweep_.findings};
  }

  const Sweep& sweep_;
  const Layout& layout_ = sweep_.layout;
  const Problem& problem_ = layout_.problem();
  GradientModel model_{problem_, sweep_.precision};
  std::map<std::string, LastSum> last_sums_;
  int64_t d_ = problem_.dim("D");
  int64_t dv_ = problem_.dim("Dv");
  Pass largest_ = layout_.largest_pass(scratch_bytes());
  int64_t rows_ = largest_.all_rows();
  int64_t keys_ = largest_.all_keys();
  int64_t pairs_ = rows_ * largest_.pitch;

  Memory memory_{sweep_.device};
  Moments q_ = memory_.moments(rows_ * d_);
  Moments grad_out_ = memory_.moments(rows_ * dv_);
  Moments k_ = memory_.moments(keys_ * d_);
  Moments v_ = memory_.moments(keys_ * dv_);
  Span<double> key_sizes_ = memory_.take<double>(keys_);
  Span<uint32_t> visible_ = memory_.take<uint32_t>(rows_ * largest_.words());
  Moments raw_ = memory_.moments(pairs_);
  Moments dp_ = memory_.moments(pairs_);
  GradientFactors factors_ = take_factors();
  Span<Spread> deltas_ = memory_.take<Spread>(rows_);
  Sums grad_q_ = memory_.sums(rows_ * d_);
  Numbers mean_keys_ = memory_.numbers(rows_ * d_);
  Sums grad_k_ = memory_.sums(keys_ * d_);
  Sums grad_v_ = memory_.sums(keys_ * dv_);
};

}  // namespace

void sweep_backward(Sweep& sweep) {
  BackwardPasses(sweep).run();
}

}  // namespace attncheck::reference::gpu
