#include "judge/scale_drift.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "judge/repeats.h"
#include "reference/budgets/budgets.h"

namespace attncheck {
namespace {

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
        slopes_(expectation.allowances(contract).outputs.at("out").scale_slopes),
        rows_(reference::rows_fitted_for_scale(problem_)) {}

  std::vector<RowFit> fits_of(int64_t head, bool with_slopes) const {
    return fit_rows(head, with_slopes ? slopes_of(head) : std::vector<double>());
  }

 private:
  // Among all rows of `out`.
  int64_t place_of(int64_t head, int64_t row) const {
    const int64_t b = row / rows_.size();
    return (b * shape_[1] + head) * shape_[2] + rows_.begin + row % rows_.size();
  }

  std::vector<double> slopes_of(int64_t head) const {
    const int64_t width = shape_[3];
    const int64_t head_size = rows_.size() * width;
    std::vector<double> slopes(shape_[0] * head_size, NAN);
    for (int64_t b = 0; b < shape_[0] && !slopes_.empty(); ++b) {
      std::copy_n(&slopes_[(b * shape_[1] + head) * head_size], head_size, &slopes[b * head_size]);
    }
    std::vector<double> nudged;
    for (int64_t row = 0; row < shape_[0] * rows_.size() && width > 0; ++row) {
      if (!std::isnan(slopes[row * width])) {
        continue;
      }
      if (nudged.empty()) {
        nudged = nudged_out(head);
      }
      const double* expected = expected_ + place_of(head, row) * width;
      for (int64_t c = 0; c < width; ++c) {
        slopes[row * width + c] = (nudged[row * width + c] - expected[c]) / kScaleNudge;
      }
    }
    return slopes;
  }

  std::vector<double> nudged_out(int64_t head) const {
    const Problem nudged = with_nudged_scale(problem_, {rows_, Range{head, head + 1}});
    const TensorMap quick =
        reference::is_packed(nudged) ? TensorMap() : reference::softmax_answers(nudged);
    if (!quick.empty()) {
      return quick.at("out").values();
    }
    return reference::Expectation(nudged, /*digits50_work=*/0).outputs().at("out").values();
  }

  // Without `slopes`, only the errors are summed.
  std::vector<RowFit> fit_rows(int64_t head, const std::vector<double>& slopes) const {
    const int64_t width = shape_[3];
    std::vector<RowFit> rows(shape_[0] * rows_.size());
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const int64_t place = place_of(head, row);
      for (int64_t c = 0; c < width && !repeated_[place]; ++c) {
        const int64_t i = place * width + c;
        if (!(sigma_[i] > 0)) {
          continue;
        }
        // Even exact rounding pulls a peaked row toward its top value, as a larger scale does.
        const double error = (got_[i] - round_to(problem_.storage, expected_[i])) / sigma_[i];
        rows[row].add(error, slopes.empty() ? 0 : slopes[row * width + c] / sigma_[i]);
      }
    }
    return rows;
  }

  const Problem& problem_;
  std::span<const double> got_;
  const double* expected_;
  const std::vector<double>& sigma_;
  const std::vector<double>& slopes_;  // that came with floors
  Range rows_;
  const Shape& shape_ = problem_.output_specs[0].shape;
  std::vector<bool> repeated_ = repeated_queries(problem_);
};

}  // namespace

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
