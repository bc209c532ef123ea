#include "judge/scale_drift.h"

#include <algorithm>
#include <cmath>

#include "judge/drift_fit.h"
#include "judge/repeats.h"

namespace attncheck {
namespace {

// Of each batch item, the last rows are fitted: under a causal mask they see most keys.
constexpr int64_t kMostFittedRows = 256;

// A kernel may round the scale, its product with log2(e), and a channel of q that hardly varies.
constexpr double kRoundingsOfScale = 3;

class DriftFinder {
 public:
  DriftFinder(reference::Expectation& expectation, std::span<const double> got,
              const Contract& contract)
      : problem_(expectation.problem()),
        got_(got),
        expected_(reinterpret_cast<const double*>(expectation.outputs().at("out").data())),
        sigma_(expectation.allowances(contract).outputs.at("out").sigma),
        rows_{std::max<int64_t>(problem_.dim("Lq") - kMostFittedRows, 0), problem_.dim("Lq")} {
    const Precision precision = contract.for_storage(problem_.storage);
    for (const Role role : {Role::operand, Role::query, Role::score, Role::intermediate}) {
      allowed_ = std::max(allowed_, kRoundingsOfScale * precision[role].unit);
    }
  }

  std::optional<ScaleDrift> drift_of(int64_t head) const {
    if (!may_hold_a_drift(fit_rows(head, {}))) {
      return std::nullopt;
    }
    const auto drift = fit_drift(fit_rows(head, nudged_out(head)), allowed_);
    return drift ? std::optional(ScaleDrift{head, std::exp(drift->size), drift->limit})
                 : std::nullopt;
  }

 private:
  static constexpr double kNudge = 1e-4;

  std::vector<double> nudged_out(int64_t head) const {
    Problem nudged = oracle_part(problem_, {rows_, Range{head, head + 1}});
    nudged.params = nudged.params.with_real("scale", problem_.params.real("scale") * (1 + kNudge));
    return reference::Expectation(nudged, /*digits50_work=*/0).outputs().at("out").values();
  }

  // Without `nudged`, only the errors are summed.
  std::vector<RowFit> fit_rows(int64_t head, const std::vector<double>& nudged) const {
    const Shape& shape = problem_.output_specs[0].shape;
    std::vector<RowFit> rows(shape[0] * rows_.size());
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const int64_t b = row / rows_.size();
      const int64_t query = rows_.begin + row % rows_.size();
      const int64_t place = (b * shape[1] + head) * shape[2] + query;
      for (int64_t c = 0; c < shape[3] && !repeated_[place]; ++c) {
        const int64_t i = place * shape[3] + c;
        if (!(sigma_[i] > 0)) {
          continue;
        }
        // Even exact rounding pulls a peaked row toward its top value, as a larger scale does.
        const double error = (got_[i] - round_to(problem_.storage, expected_[i])) / sigma_[i];
        const double step = nudged.empty() ? 0 : nudged[row * shape[3] + c] - expected_[i];
        rows[row].add(error, step / kNudge / sigma_[i]);
      }
    }
    return rows;
  }

  const Problem& problem_;
  std::span<const double> got_;
  const double* expected_;
  const std::vector<double>& sigma_;
  Range rows_;
  std::vector<bool> repeated_ = repeated_queries(problem_);
  double allowed_ = 0;
};

}  // namespace

std::vector<ScaleDrift> find_scale_drifts(reference::Expectation& expectation,
                                          std::span<const double> got, const Contract& contract) {
  const Problem& problem = expectation.problem();
  std::vector<ScaleDrift> drifts;
  if (row_dim(problem) != "Lq" || problem.has_gradients() || contract.quantization().may_scale() ||
      static_cast<double>(problem.dim("B") * problem.dim("Lq")) < kLeastFittedRows ||
      !has_room_for_a_drift(contract.for_storage(problem.storage))) {
    return drifts;
  }
  const DriftFinder finder(expectation, got, contract);
  for (int64_t head = 0; head < problem.dim("Hq"); ++head) {
    if (const auto drift = finder.drift_of(head)) {
      drifts.push_back(*drift);
    }
  }
  return drifts;
}

}  // namespace attncheck
