#include "judge/scale_drift.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "judge/repeats.h"
#include "reference/budgets/budgets.h"

namespace attncheck {
namespace {

// Of each batch item, the last rows are fitted: under a causal mask they see most keys.
constexpr int64_t kMostFittedRows = 256;

// A kernel may round the scale, its product with log2(e), and a channel of q that hardly varies.
constexpr double kRoundingsOfScale = 3;

class ScaleFitter {
 public:
  ScaleFitter(reference::Expectation& expectation, std::span<const double> got,
              const Contract& contract)
      : problem_(expectation.problem()),
        got_(got),
        expected_(reinterpret_cast<const double*>(expectation.outputs().at("out").data())),
        sigma_(expectation.allowances(contract).outputs.at("out").sigma),
        rows_(rows_fitted_for_scale(problem_)) {}

  std::vector<RowFit> fits_of(int64_t head, bool with_slopes) const {
    return fit_rows(head, with_slopes ? nudged_out(head) : std::vector<double>());
  }

 private:
  std::vector<double> nudged_out(int64_t head) const {
    const Problem nudged = with_nudged_scale(problem_, {rows_, Range{head, head + 1}});
    const TensorMap quick =
        reference::is_packed(nudged) ? TensorMap() : reference::softmax_answers(nudged);
    if (!quick.empty()) {
      return quick.at("out").values();
    }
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
        rows[row].add(error, step / kScaleNudge / sigma_[i]);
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
};

}  // namespace

Range rows_fitted_for_scale(const Problem& problem) {
  const int64_t length = problem.dim("Lq");
  return {std::max<int64_t>(length - kMostFittedRows, 0), length};
}

Problem with_nudged_scale(const Problem& problem, const Part& part) {
  Problem nudged = oracle_part(problem, part);
  nudged.params =
      nudged.params.with_real("scale", problem.params.real("scale") * (1 + kScaleNudge));
  return nudged;
}

std::vector<ScaleDrift> find_scale_drifts(reference::Expectation& expectation,
                                          std::span<const double> got, const Contract& contract) {
  std::optional<ScaleFitter> fitter;
  return find_scale_drifts(expectation.problem(), contract, [&](int64_t head, bool with_slopes) {
    if (!fitter) {
      fitter.emplace(expectation, got, contract);
    }
    return fitter->fits_of(head, with_slopes);
  });
}

std::vector<ScaleDrift> find_scale_drifts(const Problem& problem, const Contract& contract,
                                          const ScaleFits& fits_of) {
  const Precision precision = contract.for_storage(problem.storage);
  std::vector<ScaleDrift> drifts;
  if (row_dim(problem) != "Lq" || problem.has_gradients() || contract.quantization().may_scale() ||
      static_cast<double>(problem.dim("B") * problem.dim("Lq")) < kLeastFittedRows ||
      !has_room_for_a_drift(precision)) {
    return drifts;
  }
  double allowed = 0;
  for (const Role role : {Role::operand, Role::query, Role::score, Role::intermediate}) {
    allowed = std::max(allowed, kRoundingsOfScale * precision[role].unit);
  }
  for (int64_t head = 0; head < problem.dim("Hq"); ++head) {
    if (!may_hold_a_drift(fits_of(head, /*with_slopes=*/false))) {
      continue;
    }
    if (const auto drift = fit_drift(fits_of(head, /*with_slopes=*/true), allowed)) {
      drifts.push_back({head, std::exp(drift->size), drift->limit});
    }
  }
  return drifts;
}

}  // namespace attncheck
