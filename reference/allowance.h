// What a contract allows each output element. docs/budgets.md derives it.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace attncheck::reference {

// Two special budgets: rounding could give any number but not NaN; it could give anything.
inline constexpr double kAnyNumber = INFINITY;
inline constexpr double kUnjudged = NAN;

// The result on the far side of a guard whose threshold is within rounding.
struct OtherBranch {
  double value;
  double budget;
};

// The vectors are row-major over the output.
struct Allowance {
  std::vector<double> budget;     // no correct kernel is further off
  std::vector<double> sigma;      // the error to expect; 0 leaves the element out of the grade
  std::vector<double> magnitude;  // the size that the budget has to be small against
  std::map<int64_t, OtherBranch> other_branches;
  // At most this many rows have errors that are independent of each other.
  double independent_rows = INFINITY;
  // The longest sum behind an element. Its drift can pass for a truncated output.
  double longest_sum = 0;
  // An approximation that the contract allows may err to one side throughout.
  bool may_lean = false;
  // Answers that come with floors are too coarse to take differences of. So these are the slopes of
  // the rows_fitted_for_scale by the scale's logarithm, or NaN in a row that has no floors.
  std::vector<double> scale_slopes;
};

struct Allowances {
  std::map<std::string, Allowance, std::less<>> outputs;
  std::optional<std::string> out_of_range;  // what would overflow under this contract
};

}  // namespace attncheck::reference
