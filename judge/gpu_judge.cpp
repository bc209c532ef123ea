#include "judge/gpu_judge.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "judge/gpu_measurer.h"

namespace attncheck {
namespace {

using reference::gpu::Tallies;

Histogram histogram_of(const reference::gpu::Tally& tally) {
  Histogram bins(std::begin(tally.within), std::end(tally.within));
  bins.push_back(tally.elements);
  std::adjacent_difference(bins.begin(), bins.end(), bins.begin());
  return bins;
}

std::vector<WatchedHead> watched_heads(const Tallies& out, int64_t count) {
  std::vector<reference::gpu::Tally> tallies(count);
  for (int64_t i = 0; i < std::ssize(out.heads); ++i) {
    tallies[i % count].merge(out.heads[i]);
  }
  std::vector<WatchedHead> heads;
  heads.reserve(count);
  for (const reference::gpu::Tally& tally : tallies) {
    const bool is_vague = 2 * int64_t{tally.uninformative} > tally.elements - tally.exact;
    heads.push_back({tally.worst.share, is_vague ? Outcome::uninformative : Outcome::pass});
  }
  return heads;
}

// That of the worst element if one is past its budget, and else that with the highest grade.
int64_t worst_head_of(GpuMeasurer& measurer, const Judgement& judgement, const Contract& contract) {
  const Problem& problem = measurer.problem();
  const int64_t heads = problem.dim("Hq");
  const auto over = std::ranges::find_if(judgement.scores, &OutputScore::over_budget);
  const bool is_over = over != judgement.scores.end();
  const bool names_output = measurer.has(judgement.symptom);
  const TensorSpec& spec = problem.output_spec(is_over        ? over->output
                                               : names_output ? judgement.symptom
                                                              : "out");
  const auto axis = spec.axis_of("Hq") ? spec.axis_of("Hq") : spec.axis_of("Hkv");
  if (!axis) {
    return 0;
  }
  const int64_t per_place = heads / spec.shape[*axis];
  if (is_over || *axis + 1 == std::ssize(spec.shape)) {
    const Shape& index =
        std::ranges::find(judgement.scores, spec.name, &OutputScore::output)->worst_index;
    return (index[*axis] - problem.first_along(spec.axes[*axis])) * per_place;
  }
  const int64_t rows_per_place = row_major_strides(spec.shape)[*axis] / spec.row_width();
  const auto& rows = measurer.tallies(spec.name, contract).rows;
  std::vector<double> squares(spec.shape[*axis]);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    squares[row / rows_per_place % std::ssize(squares)] += rows[row].squares;
  }
  return (std::ranges::max_element(squares) - squares.begin()) * per_place;
}

}  // namespace

GpuJudge::GpuJudge(Problem problem, Venue venue)
    : problem_(std::move(problem)), venue_(std::move(venue)) {}

GpuJudge::~GpuJudge() = default;

std::optional<GpuVerdict> GpuJudge::judge(const TensorMap& got, const Contract& contract,
                                          const JudgeOptions& options) {
  GpuVerdict verdict;
  const bool worked = try_on_gpu([&](reference::gpu::Oracle& oracle) {
    GpuMeasurer measurer(oracle, got);
    verdict.judgement = attncheck::judge(measurer, contract, options);
    const Tallies& out = measurer.tallies("out", scored_contract(verdict.judgement, contract));
    verdict.shares = histogram_of(out.whole());
    verdict.heads = watched_heads(out, problem_.dim("Hq"));
    if (verdict.judgement.outcome != Outcome::pass) {
      verdict.worst_head = worst_head_of(measurer, verdict.judgement, contract);
    }
  });
  has_judged_ = has_judged_ || worked;
  return worked ? std::optional(std::move(verdict)) : std::nullopt;
}

std::optional<Gap> GpuJudge::gap(const std::string& output, const Tensor& a, const Contract& of_a,
                                 const Tensor& b, const Contract& of_b) {
  std::optional<Gap> found;
  try_on_gpu([&](reference::gpu::Oracle& oracle) {
    const reference::gpu::Measurement first(oracle, {{output, a}});
    const reference::gpu::Measurement second(oracle, {{output, b}});
    const reference::gpu::WidestGap widest = first.gap(output, of_a, second, of_b);
    found = Gap{widest.share, widest.difference};
  });
  return found;
}

std::string GpuJudge::describe_oracle(const std::function<std::string()>& cpu) const {
  if (obstacle_.empty()) {
    return has_judged_ ? venue_.oracle_name() : cpu();
  }
  const std::string earlier = has_judged_ ? venue_.oracle_name() + ", then " : "";
  return earlier + cpu() + "; not on the GPU: " + obstacle_;
}

bool GpuJudge::try_on_gpu(const std::function<void(reference::gpu::Oracle&)>& work) {
  if (!venue_.device || !obstacle_.empty()) {
    return false;
  }
  const auto setback = reference::gpu::attempt(venue_, [&] {
    if (!oracle_) {
      oracle_ = std::make_unique<reference::gpu::Oracle>(problem_, venue_);
    }
    work(*oracle_);
  });
  if (setback) {
    obstacle_ = setback->reason;
    oracle_.reset();
    bring_to_host();
  }
  return !setback;
}

}  // namespace attncheck
