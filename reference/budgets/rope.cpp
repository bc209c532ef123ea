#include <algorithm>
#include <cmath>

#include "reference/budgets/budgets.h"
#include "reference/budgets/error_model.h"
#include "reference/rope_plan.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

double rope_work(const Problem& problem) {
  return count_of(problem, "x") * kFunctionWork;
}

class RotationBudget {
 public:
  RotationBudget(const Problem& problem, const Precision& precision)
      : problem_(problem), model_(problem, precision) {}

  void add_by_angles(int64_t b, const std::vector<Frequency>& frequencies) {
    const auto offset = static_cast<double>(problem_.params.integer("position_offset"));
    const Tensor by_axis = positions_of(problem_, b);
    const std::vector<double> positions = by_axis.values();
    const int64_t axis_count = by_axis.dim(1);
    const Shape axes = axes_of_pairs(problem_);
    for_each_pair(b, [&](int64_t t, int64_t c, int64_t first, int64_t second) {
      const double position = offset + positions[t * axis_count + axes[c]];
      const double angle_error =
          position * std::abs(frequencies[c].value) * frequencies[c].roundings * model_.a;
      const double radius = std::hypot(x_[first], x_[second]);
      write(first, gain_ * radius, radius, angle_error);
      write(second, gain_ * radius, radius, angle_error);
      if (gain_ > 1) {
        range.note(Role::intermediate, gain_ * std::max(std::abs(x_[first]), std::abs(x_[second])));
      }
    });
  }

  // Given tables are exact, so only the products and their sum round.
  void add_by_tables(int64_t b) {
    const std::vector<double> cosines = table_rows_of(problem_, "cos", b).values();
    const std::vector<double> sines = table_rows_of(problem_, "sin", b).values();
    const int64_t width = problem_.dim("width");
    for_each_pair(b, [&](int64_t t, int64_t c, int64_t first, int64_t second) {
      for (const auto& [own, other] : {std::pair(first, second), std::pair(second, first)}) {
        const int64_t entry = t * width + (width == pairs_ ? c : own % channels_);
        const double along = std::abs(x_[own] * cosines[entry]);
        const double across = std::abs(x_[other] * sines[entry]);
        write(own, along + across, std::hypot(x_[first], x_[second]), 0);
        range.note(Role::intermediate, std::max(along, across));
      }
    });
  }

  Allowance take() { return std::move(out_); }

  RangeWatch range;

 private:
  // Gives the token, the pair, and the row-major places of its two channels.
  template <class Visit>
  void for_each_pair(int64_t b, const Visit& visit) const {
    const int64_t length = problem_.dim("L");
    const int64_t rows = problem_.dim("H") * length;
    for (int64_t row = b * rows; row < (b + 1) * rows; ++row) {
      for (int64_t c = 0; c < pairs_; ++c) {
        const int64_t first = row * channels_ + (interleaved_ ? 2 * c : c);
        visit(row % length, c, first, first + (interleaved_ ? 1 : pairs_));
      }
    }
  }

  void write(int64_t i, double size, double radius, double angle_error) {
    // Turning by a wrong angle moves a point by at most the arc, or the diameter.
    out_.budget[i] =
        size * (std::min(angle_error, 2.0) + arithmetic_) + format_.tiny * (1 + radius);
    out_.sigma[i] =
        square(size) * (rounding_variance(angle_error / 2) + rounding_variance(arithmetic_ / 2)) +
        square(one_underflow(format_));
    out_.magnitude[i] = size;
  }

  const Problem& problem_;
  ErrorModel model_;
  const Format& format_ = model_.format(Role::intermediate);
  int64_t channels_ = problem_.dim("D");
  int64_t pairs_ = problem_.params.integer("rotary_dim") / 2;
  bool interleaved_ = problem_.params.flag("interleaved");
  double gain_ = problem_.params.real("attention_factor");
  // A table entry, its product, and the sum. A gain is rounded, and so is its product.
  double arithmetic_ =
      3 * model_.unit(Role::intermediate) + (gain_ == 1 ? kFew : kFew + 1) * model_.a;
  std::vector<double> x_ = problem_.input("x").values();
  Allowance out_ = allowance_for(problem_.output_specs[0]);
};

}  // namespace

ClosedForm rope_budget(const Problem& problem, const Precision& precision) {
  RotationBudget budget(problem, precision);
  const bool has_tables = problem.find("cos") != nullptr;
  const auto frequencies = has_tables ? std::vector<Frequency>() : frequencies_of(problem);
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    if (has_tables) {
      budget.add_by_tables(b);
    } else {
      budget.add_by_angles(b, frequencies);
    }
  }
  Allowances allowances;
  allowances.outputs["out"] = budget.take();
  allowances.out_of_range = budget.range.overflow(precision);
  return {std::move(allowances)};
}

Entry rope_entry() {
  return {rope_work, rope_budget};
}

}  // namespace attncheck::reference
