#include "reference/gpu/measurement.h"

#include <algorithm>
#include <numeric>

#include "core/parallel.h"
#include "reference/budgets/error_model.h"

namespace attncheck::reference::gpu {
namespace {

// The `out` of a problem on the same tensors, on the device.
class RelatedOut {
 public:
  RelatedOut(const std::optional<Problem>& problem, const Venue& venue, const Contract& contract) {
    if (problem) {
      answers_ = Oracle(*problem, venue).answers(contract);
    }
  }

  Span<ElementAnswer> span() const {
    return answers_ ? answers_->outputs.at("out") : Span<ElementAnswer>();
  }

 private:
  std::shared_ptr<const Answers> answers_;
};

// Merges the runs of [heads, runs, width].
template <class T>
std::vector<T> merged_runs(const std::vector<T>& parts, int64_t runs, int64_t width) {
  std::vector<T> merged(parts.size() / runs);
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    merged[i / width / runs * width + i % width].merge(parts[i]);
  }
  return merged;
}

}  // namespace

Tally Tallies::whole() const {
  return merged_runs(heads, std::ssize(heads), 1).at(0);
}

Measurement::Measurement(Oracle& oracle, const TensorMap& outputs)
    : oracle_(oracle), mirrors_(oracle.solver().venue().mirrors) {
  for (const auto& [name, tensor] : outputs) {
    outputs_[name] = mirrors_.mirrored(tensor);
  }
}

std::vector<double> Measurement::fetch_row(const std::string& output, int64_t head,
                                           int64_t row) const {
  Tensor view = outputs_.at(output);
  const Axes axes = axes_of(view.shape());
  if (view.rank() == 4) {
    view = view.select(0, head / axes.shape[1]);
  }
  if (view.rank() == 3) {
    view = view.select(0, head % axes.shape[1]);
  }
  return mirrors_.readable(view.rank() == 2 ? view.select(0, row) : view).values();
}

Judged Measurement::judged(const std::string& output, const Answers& answers) const {
  return {mirrors_.elements_of(outputs_.at(output)), answers.outputs.at(output)};
}

Tallies Measurement::tally(const std::string& output, const Contract& contract,
                           const ShareEdges& edges) const {
  // Enough for a warp to spend little of its time on merging.
  constexpr int64_t kElementsPerRun = 4096;
  const auto answers = oracle_.answers(contract);
  const Judged result = judged(output, *answers);
  const Axes& axes = result.got.axes;
  const int64_t rows_per_run = parts_of(kElementsPerRun, std::max<int64_t>(axes.width(), kWarp));
  const int64_t runs = parts_of(axes.rows(), rows_per_run);
  const int64_t channel_runs = parts_of(axes.rows(), SumChannels::kRowsPerRun);
  Memory memory(device());
  const TallyRows by_row{result,
                         steps_of(oracle_.problem().output_spec(output).dtype),
                         edges,
                         rows_per_run,
                         memory.take<RowTally>(axes.heads() * axes.rows()),
                         memory.take<Tally>(axes.heads() * runs)};
  const SumChannels by_channel{
      result, memory.take<ChannelSums>(axes.heads() * channel_runs * axes.width())};
  device().launch(by_row);
  device().launch(by_channel);
  return {merged_runs(memory.fetch(by_row.runs), runs, 1), memory.fetch(by_row.rows),
          merged_runs(memory.fetch(by_channel.sums), channel_runs, axes.width())};
}

std::optional<Shape> Measurement::find_impossible(const Contract& contract) const {
  const Solver& solver = oracle_.solver();
  const auto answers = oracle_.answers(contract);
  const TensorSpec& spec = oracle_.problem().output_spec("out");
  Memory memory(device());
  const Span<double> from_end = memory.zeros<double>(1);
  for (const Sequence& sequence : solver.sequences()) {
    const Layout& layout = solver.layout_of(sequence);
    device().launch(
        FindImpossible{.pass = layout.whole(),
                       .masking = layout.masking(),
                       .units = ErrorModel(sequence.problem, answers->precision),
                       .may_overflow = answers->traits.out_of_range.has_value(),
                       .values = layout.input("v"),
                       .got = mirrors_.elements_of(sequence.share_of(spec, outputs_.at("out"))),
                       .out = solver.share_of(*answers, "out", sequence),
                       .lse = solver.share_of(*answers, "lse", sequence),
                       .from_end = from_end});
  }
  const auto found = static_cast<int64_t>(memory.fetch(from_end)[0]);
  if (found == 0) {
    return std::nullopt;
  }
  return unravel(element_count(spec.shape) - found, spec.shape);
}

std::vector<RowFit> Measurement::fit_scale(const Contract& contract, int64_t rows,
                                           const std::optional<Problem>& nudged,
                                           double nudge) const {
  const auto answers = oracle_.answers(contract);
  const RelatedOut related(nudged, oracle_.solver().venue(), contract);
  const Judged out = judged("out", *answers);
  Memory memory(device());
  const Span<RowFit> fits = memory.take<RowFit>(out.got.axes.heads() * rows);
  device().launch(
      FitScale{out, steps_of(oracle_.problem().storage), rows, related.span(), nudge, fits});
  return memory.fetch(fits);
}

std::vector<RowFit> Measurement::fit_delta(const Contract& contract,
                                           const std::optional<Problem>& on_keys) const {
  const Problem& problem = oracle_.problem();
  const auto answers = oracle_.answers(contract);
  const RelatedOut related(on_keys, oracle_.solver().venue(), contract);
  const Judged grad_q = judged("grad.q", *answers);
  Memory memory(device());
  const Span<RowFit> fits = memory.take<RowFit>(grad_q.got.axes.heads() * grad_q.got.axes.rows());
  device().launch(FitDelta{grad_q, mirrors_.elements_of(problem.input(kGradOut)),
                           answers->outputs.at("out"), related.span(), problem.params.real("scale"),
                           fits});
  return memory.fetch(fits);
}

WidestGap Measurement::gap(const std::string& output, const Contract& contract,
                           const Measurement& other, const Contract& other_contract) const {
  const auto answers = oracle_.answers(contract);
  const auto other_answers = oracle_.answers(other_contract);
  Memory memory(device());
  const Span<WidestGap> widest = memory.zeros<WidestGap>(1);
  device().launch(
      MeasureGap{judged(output, *answers), other.judged(output, *other_answers), widest});
  return memory.fetch(widest)[0];
}

std::vector<bool> Measurement::repeated_queries() const {
  const Elements q = mirrors_.elements_of(oracle_.problem().input("q"));
  const int64_t length = q.axes.rows();
  Memory memory(device());
  const HashRows job{q, memory.take<uint64_t>(q.axes.heads() * length)};
  device().launch(job);
  const std::vector<uint64_t> hashes = memory.fetch(job.hashes);
  std::vector<uint8_t> repeated(hashes.size());
  parallel_for(q.axes.heads(), [&](int64_t head) {
    std::vector<int64_t> rows(length);
    std::iota(rows.begin(), rows.end(), head * length);
    std::ranges::stable_sort(rows, {}, [&](int64_t row) { return hashes[row]; });
    for (int64_t i = 1; i < length; ++i) {
      repeated[rows[i]] = hashes[rows[i]] == hashes[rows[i - 1]] ? 1 : 0;
    }
  });
  return {repeated.begin(), repeated.end()};
}

}  // namespace attncheck::reference::gpu
