#include "judge/reasons.h"

#include <fmt/core.h>

#include <cmath>

namespace attncheck {

std::string budget_reason(const OutputScore& score) {
  std::string reason = fmt::format("{}{} is {:.9g}, expected {:.9g}", score.output,
                                   to_string(score.worst_index), score.got, score.expected);
  if (std::isfinite(score.worst_share)) {
    reason += fmt::format(" ± {:.2g}: {:.3g} times its budget", score.budget, score.worst_share);
  }
  return reason + fmt::format(" ({} of {} elements are wrong)", score.over_budget, score.elements);
}

bool leans(const OutputScore& score) {
  return score.bias && std::abs(*score.bias) > score.bias_limit;
}

std::string grade_reason(const OutputScore& score) {
  if (!score.grade_is_high()) {
    return fmt::format("{} leans {} zero by {:.2f} of the expected error (the limit is {:.2f}){}",
                       score.output, *score.bias < 0 ? "toward" : "away from",
                       std::abs(*score.bias), score.bias_limit,
                       *score.bias < 0 ? ", as when it is truncated and not rounded" : "");
  }
  const LocalGrade worst = score.grade > score.grade_limit
                               ? LocalGrade{"", *score.grade, score.grade_limit}
                               : *score.local;
  return fmt::format(
      "{} is inside its budget, but {}its error is {:.3g} times what rounding would give (the "
      "limit is {:.3g})",
      score.output, worst.group.empty() ? "" : "in " + worst.group + " ", worst.grade, worst.limit);
}

}  // namespace attncheck
