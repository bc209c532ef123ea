#include "judge/gpu_measurer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <unordered_set>

#include "core/element_runs.h"
#include "judge/impossible.h"
#include "judge/part.h"
#include "reference/budgets/budgets.h"
#include "reference/budgets/error_model.h"
#include "reference/gpu/self_check.h"

namespace attncheck {
namespace {

namespace gpu = reference::gpu;

gpu::ShareEdges share_edges() {
  static_assert(std::size(kShareEdges) == gpu::kShareEdgeCount);
  gpu::ShareEdges edges{};
  std::ranges::copy(kShareEdges, edges.at);
  return edges;
}

double count_distinct_rows(const std::vector<gpu::RowTally>& rows) {
  std::unordered_set<uint64_t> distinct;
  for (size_t row = 0; row < rows.size() && distinct.size() < kRowsThatCount; ++row) {
    if (rows[row].graded > 0) {
      distinct.insert(rows[row].fingerprint);
    }
  }
  return static_cast<double>(distinct.size());
}

// Of sums of the same terms in another order.
bool is_same_sum(double a, double b) {
  return a == b || std::abs(a - b) <= 0x1p-30 * std::abs(b);
}

}  // namespace

Precision GpuMeasurer::precision_of(const Contract& contract) const {
  return contract.for_storage(problem().storage);
}

std::optional<std::string> GpuMeasurer::out_of_range(const Contract& contract) {
  return oracle_.answers(contract)->traits.out_of_range;
}

const gpu::Tallies& GpuMeasurer::tallies(const std::string& output, const Contract& contract) {
  const Precision precision = precision_of(contract);
  for (const Known& known : known_) {
    if (known.precision == precision && known.output == output) {
      return known.tallies;
    }
  }
  const TensorSpec& spec = problem().output_spec(output);
  gpu::Tallies fresh = measurement_.tally(output, contract, share_edges());
  const gpu::Tally whole = fresh.whole();
  if (whole.elements != element_count(spec.shape)) {
    throw std::runtime_error(
        fmt::format("it has scored {} elements of {}", whole.elements, output));
  }
  check_row(spec, contract, fresh, whole.elements - 1);
  check_row(spec, contract, fresh, whole.worst.position);
  if (whole.over_budget > 0) {
    gpu::check_around(oracle_.solver(), *oracle_.answers(contract), contract, output,
                      unravel(whole.worst.position, spec.shape));
  }
  return known_.emplace_back(Known{precision, output, std::move(fresh)}).tallies;
}

// Scores the row of that element on the host, from the device's answers.
void GpuMeasurer::check_row(const TensorSpec& output, const Contract& contract,
                            const gpu::Tallies& tallies, int64_t position) {
  const gpu::Axes axes = gpu::axes_of(output.shape);
  const int64_t row = position / axes.width();
  const int64_t head = row / axes.rows();
  TensorSpec spec = output;
  spec.shape = {axes.width()};
  std::vector<double> expected(axes.width());
  reference::Allowance allowance = reference::allowance_for(spec);
  int64_t c = 0;
  for (const reference::ElementAnswer& answer :
       oracle_.answers(contract)->fetch(output.name, row * axes.width(), axes.width())) {
    reference::store_answer(answer, c++, expected.data(), allowance);
  }
  const std::vector<double> got = measurement_.fetch_row(output.name, head, row % axes.rows());
  const ScoredOutput own = score_output(spec, got, expected, allowance, precision_of(contract));

  const gpu::Tally& of_head = tallies.heads.at(head);
  const bool has_worst = of_head.worst.position / axes.width() == row;
  const bool shares_agree = has_worst
                                ? is_same_sum(of_head.worst.share, own.score.worst_share)
                                : of_head.worst.share * (1 + 0x1p-30) >= own.score.worst_share;
  const gpu::RowTally& of_row = tallies.rows.at(row);
  if (!shares_agree || of_head.over_budget < own.score.over_budget ||
      of_row.graded != own.rows[0].count || !is_same_sum(of_row.squares, own.rows[0].sum)) {
    throw std::runtime_error(fmt::format("its score of {}{} disagrees with the host's", output.name,
                                         to_string(unravel(position, output.shape))));
  }
}

ScoredOutput GpuMeasurer::score(const TensorSpec& output, const Contract& contract) {
  const gpu::Tallies& all = tallies(output.name, contract);
  const gpu::Tally whole = all.whole();
  const auto answers = oracle_.answers(contract);
  const reference::ElementAnswer worst = answers->fetch(output.name, whole.worst.position, 1)[0];
  ScoredOutput scored{{.output = output.name,
                       .worst_share = whole.worst.share,
                       .worst_index = unravel(whole.worst.position, output.shape),
                       .got = whole.worst.got,
                       .expected = worst.value,
                       .budget = worst.budget,
                       .max_error = whole.max_error,
                       .max_ulps = whole.max_ulps,
                       .elements = whole.elements,
                       .over_budget = whole.over_budget,
                       .uninformative = whole.uninformative,
                       .exact = whole.exact}};
  SquareSum graded;
  scored.rows.reserve(all.rows.size());
  for (const gpu::RowTally& row : all.rows) {
    graded.add(scored.rows.emplace_back(SquareSum{row.squares, row.graded}));
  }
  scored.channels.resize(output.row_width());
  for (size_t i = 0; i < all.channels.size(); ++i) {
    const RowFit& fit = all.channels[i].fit;
    scored.channels[i % scored.channels.size()].add({fit.errors, static_cast<int64_t>(fit.count)});
  }
  const reference::Allowance& traits = answers->traits.outputs.at(output.name);
  const bool takes_bias = bias_is_telling(output, traits, precision_of(contract));
  set_grades(scored.score, graded, takes_bias ? std::optional(whole.lean) : std::nullopt,
             std::min(count_distinct_rows(all.rows), traits.independent_rows));
  return scored;
}

Independence GpuMeasurer::independence(const TensorSpec& output, const Contract& contract) {
  std::vector<double> head_sizes;
  for (const gpu::Tally& head : tallies(output.name, contract).heads) {
    head_sizes.push_back(head.sizes);
  }
  const double rows = oracle_.answers(contract)->traits.outputs.at(output.name).independent_rows;
  return independence_of(output, precision_of(contract), rows, head_sizes, /*sampled=*/false);
}

// The device only finds the row. The CPU oracle judges it.
bool GpuMeasurer::fails_as_impossible(const Contract& contract, Judgement& judgement) {
  const std::optional<Shape> index = measurement_.find_impossible(contract);
  if (!index) {
    return false;
  }
  oracle_.solver().venue().mirrors.bring_to_host();
  const Range head{(*index)[1], (*index)[1] + 1};
  const Range row{(*index)[2], (*index)[2] + 1};
  Expectation part(oracle_part(problem(), {row, head}), /*digits50_work=*/0);
  const Tensor out = got_.at("out").slice(1, head.begin, head.end).slice(2, row.begin, row.end);
  if (!attncheck::fails_as_impossible(part, contract, out.values(), std::nullopt, judgement)) {
    throw gpu::NotCovered("an element is at the very end of what rounding can give");
  }
  return true;
}

std::vector<ScaleDrift> GpuMeasurer::scale_drifts(const Contract& contract) {
  const Range rows = reference::rows_fitted_for_scale(problem());
  const int64_t heads = problem().dim("Hq");
  // Each is worked out for all heads when the first needs it.
  std::vector<RowFit> plain;
  std::vector<RowFit> sloped;
  return find_scale_drifts(problem(), contract, [&](int64_t head, bool with_slopes) {
    std::vector<RowFit>& all = with_slopes ? sloped : plain;
    if (all.empty()) {
      const auto nudged =
          with_slopes ? std::optional(with_nudged_scale(problem(), {.rows = rows})) : std::nullopt;
      all = measurement_.fit_scale(contract, rows.size(), nudged, kScaleNudge);
    }
    const std::vector<bool>& repeated = known_repeats();
    std::vector<RowFit> fits;
    for (int64_t item = head; item < problem().dim("B") * heads; item += heads) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        const bool is_repeated = repeated[item * rows.end + rows.begin + i];
        fits.push_back(is_repeated ? RowFit() : all[item * rows.size() + i]);
      }
    }
    return fits;
  });
}

std::optional<CommonFactor> GpuMeasurer::common_factor(const TensorSpec& output,
                                                       const Contract& contract) {
  const auto& channels = tallies(output.name, contract).channels;
  const auto found = fit_common_factor(problem(), output, contract, [&](int64_t head) {
    const auto first = channels.begin() + head * output.row_width();
    return std::vector(first, first + output.row_width());
  });
  return found && repeats(output, contract) ? std::nullopt : found;
}

std::optional<DeltaDrift> GpuMeasurer::delta_drift(const Contract& contract) {
  const auto fits = [&](bool with_slopes) {
    return measurement_.fit_delta(
        contract, with_slopes ? std::optional(with_keys_as_values(problem())) : std::nullopt);
  };
  const auto error_of_grad_v = [&] {
    const gpu::Tally grad_v = tallies("grad.v", contract).whole();
    return std::sqrt(grad_v.squared_errors / grad_v.squared_values);
  };
  const auto found = fit_delta_drift(precision_of(contract), fits, error_of_grad_v);
  return found && repeats(problem().output_spec("grad.q"), contract) ? std::nullopt : found;
}

const std::vector<bool>& GpuMeasurer::known_repeats() {
  if (repeated_queries_.empty()) {
    repeated_queries_ = measurement_.repeated_queries();
  }
  return repeated_queries_;
}

// It is asked only about a result that is about to fail.
std::optional<Repeats> GpuMeasurer::repeats(const TensorSpec& output, const Contract& contract) {
  oracle_.solver().venue().mirrors.bring_to_host();
  return find_repeats(problem(), output, precision_of(contract));
}

// Like `repeats`, it is asked only about a result that is about to fail.
double GpuMeasurer::largest_in(const std::string& tensor) {
  oracle_.solver().venue().mirrors.bring_to_host();
  return largest_finite(has(tensor) ? got_.at(tensor) : problem().input(tensor));
}

}  // namespace attncheck
