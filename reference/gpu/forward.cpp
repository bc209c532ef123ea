#include "core/parallel.h"
#include "reference/budgets/softmax_panel.h"
#include "reference/gpu/sweeps.h"

namespace attncheck::reference::gpu {
namespace {

class ForwardPasses {
 public:
  ForwardPasses(const Sweep& sweep, const ForwardModel& model) : sweep_(sweep), model_(model) {}

  void run() const {
    for (const Pass& heads : layout_.by_heads(largest_)) {
      sweep_.pack(heads, By::key, "k", k_, key_sizes_);
      sweep_.pack(heads, By::key, "v", v_);
      sweep_.device.launch(FindPeaks{heads, dv_, v_.values.wide, peaks_});
      for (const Pass& pass : Layout::by_rows(heads, largest_)) {
        stop_if_cancelled();
        run(pass);
      }
    }
  }

 private:
  ScratchBytes scratch_bytes() const {
    constexpr int64_t kWide = sizeof(double);
    const int64_t bound = narrow_ ? sizeof(float) : sizeof(double);
    const int64_t moments = kWide + 2 * bound;
    return {.per_pair = moments + bound + 1,
            .per_row = d_ * moments + dv_ * (moments + bound) + int64_t{sizeof(OutTerms)},
            .per_key = (d_ + dv_) * moments + dv_ + kWide};
  }

  void run(const Pass& pass) const {
    Device& device = sweep_.device;
    const Masking masking = layout_.masking();
    const Output& lse = sweep_.outputs.at("lse");
    sweep_.pack(pass, By::query, "q", q_);
    device.launch(MarkVisible{pass, masking, visible_, sweep_.findings});
    if (masking.sinks.exists() && !layout_.problem().params.flag("lse_sinks")) {
      weigh(pass, {masking.mask, masking.bias, masking.slopes}, {}, lse);
      weigh(pass, masking, terms_, {});
    } else {
      weigh(pass, masking, terms_, lse);
    }
    sweep_.multiply(pass, SumOver::keys, dv_,
                    {{pairs_.values, v_.values, sums_.values},
                     {weights_, v_.sizes, sums_.sizes},
                     {pairs_.sizes, v_.sizes, sums_.errors},
                     {pairs_.squares, v_.squares, sums_.variances}});
    device.launch(FinishOut{pass, model_, sweep_.empty_rows(), terms_, visible_, v_.values.wide,
                            peaks_, sums_, sweep_.outputs.at("out"), sweep_.findings});
  }

  void weigh(const Pass& pass, const Masking& masking, Span<OutTerms> terms,
             const Output& lse) const {
    sweep_.multiply_rows(pass, d_, q_, k_, pairs_);
    const Scores scores{pass, masking, visible_, key_sizes_, pairs_};
    sweep_.device.launch(
        Weigh{scores, model_, sweep_.empty_rows(), weights_, terms, lse, sweep_.findings});
  }

  const Sweep& sweep_;
  const ForwardModel& model_;
  const Layout& layout_ = sweep_.layout;
  int64_t d_ = layout_.problem().dim("D");
  int64_t dv_ = layout_.problem().dim("Dv");
  bool narrow_ = layout_.suits_f32();
  Pass largest_ = layout_.largest_pass(scratch_bytes());
  int64_t rows_ = largest_.all_rows();
  int64_t keys_ = largest_.all_keys();

  Memory memory_{sweep_.device};
  Moments q_ = memory_.moments(rows_ * d_, narrow_);
  Moments k_ = memory_.moments(keys_ * d_, narrow_);
  Moments v_ = memory_.moments(keys_ * dv_, narrow_);
  Span<double> key_sizes_ = memory_.take<double>(keys_);
  Span<double> peaks_ =
      memory_.take<double>(largest_.heads.size * parts_of(largest_.keys, kKeysPerWord) * dv_);
  Span<uint32_t> visible_ = memory_.take<uint32_t>(rows_ * largest_.words());
  Moments pairs_ = memory_.moments(rows_ * largest_.pitch, narrow_);
  Numbers weights_ = memory_.numbers(rows_ * largest_.pitch, narrow_);
  Span<OutTerms> terms_ = memory_.take<OutTerms>(rows_);
  Sums sums_ = memory_.sums(rows_ * dv_, narrow_);
};

}  // namespace

void sweep_forward(Sweep& sweep) {
  const Problem& problem = sweep.layout.problem();
  const ErrorModel model(problem, sweep.precision);
  for (const char* output : {"out", "lse"}) {
    sweep.traits.outputs[output] = {.longest_sum = static_cast<double>(problem.dim("Lk")),
                                    .may_lean = weights_may_lean(problem, model)};
  }
  const ForwardModel forward = forward_model(problem, model);
  ForwardPasses(sweep, forward).run();
}

}  // namespace attncheck::reference::gpu
