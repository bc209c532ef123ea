#include "reference/rope_plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "reference/budgets/error_model.h"

namespace attncheck::reference {
namespace {

// A given frequency is exact. Its product with the position rounds once, and a sine's own division
// by 2π as much again.
constexpr double kGivenFrequencyRoundings = 2;

}  // namespace

RopeScaling::RopeScaling(const Problem& problem)
    : base_(problem.params.real("base")), rotary_dim_(problem.params.real("rotary_dim")) {
  if (!problem.params.is_set("scaling")) {
    return;
  }
  static const std::map<std::string, Type> kTypes = {{"default", Type::none},
                                                     {"linear", Type::linear},
                                                     {"llama3", Type::llama3},
                                                     {"yarn", Type::yarn},
                                                     {"longrope", Type::longrope}};
  const Params scaling = problem.params.nested("scaling");
  type_ = kTypes.at(scaling.word("rope_type"));
  factor_ = scaling.has("factor") ? scaling.real("factor") : 1;
  constexpr const char* kTrainedLength = "original_max_position_embeddings";
  trained_length_ = scaling.has(kTrainedLength) ? scaling.real(kTrainedLength) : 0;
  if (type_ == Type::llama3) {
    least_turns_ = scaling.real("low_freq_factor");
    most_turns_ = scaling.real("high_freq_factor");
  } else if (type_ == Type::yarn) {
    least_turns_ = scaling.real("beta_slow");
    most_turns_ = scaling.real("beta_fast");
    truncates_ = scaling.flag("truncate");
  } else if (type_ == Type::longrope) {
    const bool is_long = static_cast<double>(problem.dim("span")) > trained_length_;
    listed_ = scaling.reals(is_long ? "long_factor" : "short_factor");
  }
}

double RopeScaling::roundings(double frequency, int64_t pair, double before) const {
  if (type_ != Type::llama3 && type_ != Type::yarn) {
    return before + (type_ == Type::none ? 0 : 1);
  }
  const std::identity exact;
  double kept = 0;
  // Absolute, and counted in roundings. Its own arithmetic makes two.
  double kept_error = 2;
  if (type_ == Type::llama3) {
    kept = kept_by_turns(frequency, exact);
    const double turns = trained_length_ * frequency / two_pi<double>();
    const double band = most_turns_ - least_turns_;
    kept_error += band > 0 ? (before + 1) * turns / band : 0;
  } else {
    kept = kept_by_index<double>(pair, exact);
    const auto [first, last] = yarn_ramp<double>(exact);
    kept_error += truncates_ ? 0 : kFew * std::abs(last / (last - first));
  }
  // Rounding cannot carry a share onto the ramp from farther off than this.
  constexpr double kReach = 1e-3;
  if (kept < -kReach || kept > 1 + kReach) {
    return before + 1;
  }
  // An error in the share moves the frequency by that part of the gap between its two ends.
  const double gap = std::abs(frequency - frequency / factor_);
  return before + 2 + kept_error * gap / scaled(frequency, pair, exact);
}

Shape axes_of_pairs(const Problem& problem) {
  Shape axes(problem.params.integer("rotary_dim") / 2);
  const Tensor* positions = problem.find("positions");
  if (positions == nullptr || positions->rank() < 3) {
    return axes;
  }
  const Shape sections = problem.params.integers("sections");
  const int64_t count = std::ssize(sections);
  if (problem.params.word("section_layout") == "interleaved") {
    for (int64_t pair = 0; pair < std::ssize(axes); ++pair) {
      axes[pair] = pair / count < sections[pair % count] ? pair % count : 0;
    }
    return axes;
  }
  auto next = axes.begin();
  for (int64_t axis = 0; axis < count; ++axis) {
    next = std::fill_n(next, sections[axis], axis);
  }
  return axes;
}

Shape frequency_runs(const Problem& problem) {
  return problem.params.word("section_layout") == "separate"
             ? problem.params.integers("sections")
             : Shape{problem.params.integer("rotary_dim") / 2};
}

Tensor positions_of(const Problem& problem, int64_t b) {
  const int64_t length = problem.dim("L");
  const Tensor* given = problem.find("positions");
  if (given == nullptr) {
    std::vector<double> consecutive(length);
    std::iota(consecutive.begin(), consecutive.end(), 0.0);
    return Tensor::from_values(DType::i64, {length, 1}, consecutive);
  }
  return (given->rank() == 3 ? given->select(1, b) : given->slice(0, b, b + 1)).swap_axes(0, 1);
}

Tensor table_rows_of(const Problem& problem, const char* table, int64_t b) {
  const Tensor& whole = problem.input(table);
  if (whole.rank() == 3) {
    return whole.select(0, whole.dim(0) == 1 ? 0 : b);
  }
  const int64_t offset = problem.params.integer("position_offset");
  const std::vector<double> positions = positions_of(problem, b).values();
  Tensor rows = Tensor::zeros(whole.dtype(), {std::ssize(positions), whole.dim(1)});
  for (int64_t t = 0; t < std::ssize(positions); ++t) {
    rows.select(0, t).copy_from(whole.select(0, static_cast<int64_t>(positions[t]) + offset));
  }
  return rows;
}

std::vector<Frequency> frequencies_of(const Problem& problem) {
  std::vector<Frequency> frequencies;
  if (const Tensor* given = problem.find("inv_freq")) {
    for (const double value : given->values()) {
      frequencies.push_back({value, kGivenFrequencyRoundings});
    }
    return frequencies;
  }
  const RopeScaling scaling(problem);
  const double log_base = std::log(problem.params.real("base"));
  for (const int64_t pairs : frequency_runs(problem)) {
    for (int64_t c = 0; c < pairs; ++c) {
      const double log_frequency = -static_cast<double>(c) / static_cast<double>(pairs) * log_base;
      const double plain = std::exp(log_frequency);
      // The exponent's rounding is amplified by its size; then come pow, 1/x and the product.
      const double roundings = std::abs(log_frequency) + kFew;
      frequencies.push_back(
          {scaling.scaled(plain, c, std::identity()), scaling.roundings(plain, c, roundings)});
    }
  }
  return frequencies;
}

}  // namespace attncheck::reference
