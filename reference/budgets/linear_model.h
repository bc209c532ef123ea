// What the budgets of linear attention's outputs and of its gradients share.
#pragma once

#include <algorithm>
#include <cmath>

#include "reference/budgets/error_model.h"

namespace attncheck::reference {

inline constexpr double kGuardThreshold = 1e-10;
inline constexpr double kGuardAddend = 1e-20;

// φ(x + offset), and a bound on the error of computing it.
struct Feature {
  double value;
  double error;
};

class FeatureModel {
 public:
  FeatureModel(const Params& params, const ErrorModel& model)
      : model_(model),
        offset_(params.real("offset")),
        identity_(params.word("feature_map") == "identity") {}

  bool is_identity() const { return identity_; }
  bool changes_nothing() const { return identity_ && offset_ == 0; }

  Feature of(double x) const {
    if (changes_nothing()) {
      return {x, 0};
    }
    const double step = model_.a + model_.unit(Role::intermediate);
    const double y = x + offset_;
    const double y_error = offset_ == 0 ? 0 : step * (std::abs(y) + std::abs(offset_));
    if (identity_) {
      return {y, y_error};
    }
    if (y > 0) {
      return {y + 1, y_error + step * (y + 1)};
    }
    // exp turns its argument's absolute error, that of scaling by log2(e) too, into a relative one.
    const double value = std::exp(y);
    const double relative = std::expm1(std::min(y_error - model_.a * y, 1.0));
    return {value, value * (relative + step + kFew * model_.a)};
  }

 private:
  const ErrorModel& model_;
  double offset_;
  bool identity_;
};

}  // namespace attncheck::reference
