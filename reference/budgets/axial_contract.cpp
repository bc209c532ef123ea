#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "reference/budgets/budgets.h"
#include "reference/budgets/error_model.h"
#include "reference/lattice.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

constexpr double kGuardShare = 1e-3;

// A sum of products, with what its error depends on.
struct Sum {
  double value = 0;
  double sizes = 0;
  double squares = 0;

  void add(double term) {
    value += term;
    sizes += std::abs(term);
    squares += square(term);
  }
};

struct Estimate {
  double value;
  double budget;
  double variance;
  double magnitude;
};

class LineBudget {
 public:
  LineBudget(const ErrorModel& model, double terms, bool sparse)
      : sparse_(sparse),
        tiny_(model.format(sparse ? Role::operand : Role::accumulator).tiny),
        tiny_sum_(model.format(Role::intermediate).tiny) {
    const double inputs = model.narrowing("kernel") + model.narrowing("x");
    // A sparse kernel may be normalized first, which makes it a computed operand.
    const double operand = sparse ? model.unit(Role::operand) : 0;
    const double stored = sparse ? model.unit(Role::intermediate) : 0;
    const double summing = model.a * (terms + 2);
    const double spread = summation_variance(terms + 2, model.u);
    numerator_ = inputs + operand + stored + summing;
    numerator_variance_ = rounding_variance(inputs + operand + stored) + spread;
    denominator_ = model.narrowing("kernel") + stored + summing;
    denominator_variance_ = rounding_variance(model.narrowing("kernel") + stored) + spread;
  }

  // Whether |d| is within rounding of the guard's threshold.
  bool either_branch(const Sum& d) const {
    const double margin = std::abs(d.value) - kGuardShare * d.sizes;
    return sparse_ && std::abs(margin) < (1 + kGuardShare) * denominator_ * d.sizes;
  }

  bool divides(const Sum& d) const { return sparse_ && std::abs(d.value) > kGuardShare * d.sizes; }

  Estimate undivided(const Sum& num, double x_sizes) const {
    return {num.value, numerator_ * num.sizes + tiny_ * x_sizes + tiny_sum_,
            numerator_variance_ * (num.squares + square(num.value)) + square(tiny_ * x_sizes / 16),
            num.sizes};
  }

  Estimate divided(const Sum& num, const Sum& d, double x_sizes) const {
    const double size = std::abs(d.value);
    const double out = num.value / d.value;
    const double d_error = denominator_ * d.sizes;
    // A kernel divides by nothing below the guard's threshold. The 2 is for that one's own
    // rounding.
    const double largest =
        2 * ((1 + numerator_) * num.sizes + tiny_sum_) / (kGuardShare * d.sizes) + tiny_ * x_sizes;
    if (d_error >= size) {
      const double value = std::isfinite(out) ? out : 0;
      return {value, std::abs(value) + largest, 0, num.sizes / d.sizes};
    }
    const double error = numerator_ * num.sizes + tiny_sum_ + std::abs(out) * d_error;
    const double variance = numerator_variance_ * (num.squares + square(num.value)) +
                            denominator_variance_ * square(out) * (d.squares + square(size)) +
                            square(tiny_sum_ / 16);
    return {out, std::min(error / (size - d_error) + tiny_ * x_sizes, std::abs(out) + largest),
            variance / square(size) + square(tiny_ * x_sizes / 16), num.sizes / size};
  }

 private:
  bool sparse_;
  double tiny_;
  double tiny_sum_;
  double numerator_;
  double numerator_variance_;
  double denominator_;
  double denominator_variance_;
};

struct LineData {
  const double* kernel;  // [A, A]
  const double* x;       // all of it
  int64_t channels;
  std::vector<std::ptrdiff_t> rows;
  const Line& line;
};

struct FrameNotes {
  RangeWatch range;
  std::map<int64_t, OtherBranch> other_branches;
};

void budget_line(const LineBudget& budget, const LineData& data, Allowance& out,
                 FrameNotes& notes) {
  const auto length = std::ssize(data.rows);
  for (int64_t i = 0; i < length; ++i) {
    const double* weights = data.kernel + i * length;
    Sum d;
    for (const auto j : data.line.present) {
      d.add(weights[j]);
    }
    for (int64_t c = 0; c < data.channels; ++c) {
      Sum num;
      double x_sizes = 0;
      for (const auto j : data.line.present) {
        const double x = data.x[data.rows[j] * data.channels + c];
        num.add(weights[j] * x);
        x_sizes += std::abs(x);
      }
      notes.range.note(Role::accumulator, num.sizes);
      notes.range.note(Role::intermediate, std::max(std::abs(num.value), d.sizes));
      const auto branch = [&](bool divides) {
        return divides ? budget.divided(num, d, x_sizes) : budget.undivided(num, x_sizes);
      };
      const Estimate taken = branch(budget.divides(d));
      const int64_t position = data.rows[i] * data.channels + c;
      out.budget[position] = std::isnan(taken.budget) ? kAnyNumber : taken.budget;
      out.sigma[position] = taken.variance;
      out.magnitude[position] = taken.magnitude;
      if (budget.either_branch(d)) {
        const Estimate other = branch(!budget.divides(d));
        notes.other_branches[position] = {other.value, other.budget};
      }
    }
  }
}

double axial_contract_work(const Problem& problem) {
  return count_of(problem, "x") * static_cast<double>(problem.input("kernel").dim(-1));
}

}  // namespace

ClosedForm axial_contract_budget(const Problem& problem, const Precision& precision) {
  const ErrorModel model(problem, precision);
  const Lattice lattice(problem);
  const int64_t axis = problem.params.integer("axis");
  const int64_t length = lattice.shape[axis];
  const std::vector<Line> lines = lattice.lines(axis);
  const std::vector<double> x = problem.input("x").values();
  const std::vector<double> kernels = problem.input("kernel").values();
  const bool shared = problem.input("kernel").rank() == 2;

  Allowance out = allowance_for(problem.output_specs[0]);
  out.longest_sum = static_cast<double>(length);
  if (shared && lattice.sparse) {
    // The rounding of each row's d is the same in every frame and channel.
    out.independent_rows = static_cast<double>(length);
  }
  std::vector<FrameNotes> notes(lattice.frames);
  parallel_for(lattice.frames, [&](int64_t frame) {
    for (int64_t n = 0; n < std::ssize(lines); ++n) {
      const Line& line = lines[n];
      const int64_t kernel = shared ? 0 : frame * std::ssize(lines) + n;
      const LineBudget budget(model, static_cast<double>(line.present.size()), lattice.sparse);
      const LineData data{&kernels[kernel * length * length], x.data(), problem.dim("C"),
                          lattice.rows(frame, line), line};
      budget_line(budget, data, out, notes[frame]);
    }
  });
  RangeWatch range;
  for (FrameNotes& frame : notes) {
    range.merge(frame.range);
    out.other_branches.merge(frame.other_branches);
  }
  return {{{{"out", std::move(out)}}, range.overflow(precision)}};
}

Entry axial_contract_entry() {
  return {axial_contract_work, axial_contract_budget};
}

}  // namespace attncheck::reference
