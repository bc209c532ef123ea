#include "judge/drift_fit.h"

#include <algorithm>
#include <cmath>

#include "reference/budgets/error_model.h"

namespace attncheck {
namespace {

using reference::square;

constexpr double kStandardErrors = 8;

// The drift must be half of the expected error, and half of the squared error that is there.
constexpr double kLeastEffect = 0.5;
constexpr double kLeastExplained = 0.5;

RowFit total_of(const std::vector<RowFit>& rows) {
  RowFit all;
  for (const RowFit& row : rows) {
    all.merge(row);
  }
  return all;
}

}  // namespace

bool may_hold_a_drift(const std::vector<RowFit>& rows) {
  const RowFit all = total_of(rows);
  return all.errors > square(kLeastEffect) * all.count;
}

std::optional<Drift> fit_drift(const std::vector<RowFit>& rows, double allowed) {
  const RowFit all = total_of(rows);
  const double drift = all.along / all.slopes;
  double scatter = 0;
  double concentration = 0;
  for (const RowFit& row : rows) {
    scatter += square(row.along - drift * row.slopes);
    concentration += square(row.slopes / all.slopes);
  }
  const double explained = drift * all.along;
  const double limit = allowed + kStandardErrors * std::sqrt(scatter) / all.slopes;
  if (1 / concentration >= kLeastFittedRows && std::abs(drift) > limit &&
      explained > std::max(kLeastExplained * all.errors, square(kLeastEffect) * all.count)) {
    return Drift{drift, limit};
  }
  return std::nullopt;
}

}  // namespace attncheck
