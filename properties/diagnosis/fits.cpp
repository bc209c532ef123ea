// Fitting one number to the wrong part of an output.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "properties/diagnosis/hypotheses.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

// One number fits any few elements, so a fit needs this many to mean something.
constexpr size_t kLeastElementsForFit = 16;

// A fit that leaves more of the squared error has only soaked up some noise.
constexpr double kMostLeftByFit = 0.5;

// All values are over their expected errors.
class Fitter {
 public:
  Fitter(const Evidence& evidence, const Contract& contract, Deadline deadline)
      : evidence_(evidence),
        problem_(evidence.witness.problem),
        focus_(evidence.focused()),
        judged_result_(focus_),
        errors_(judged_result_.errors(evidence.output, contract)),
        positions_(errors_.positions(with_whole_rows(evidence.place, evidence.spec()))),
        deadline_(deadline) {
    std::erase_if(positions_, [&](int64_t i) { return !std::isnormal(errors_.sigma()[i]); });
    // Where the right value is near 0 and the wrong one is not, its own rounding counts.
    const double unit = format_of(evidence.spec().dtype).unit;
    for (const int64_t i : positions_) {
      sigmas_.push_back(std::max(errors_.sigma()[i], unit * std::abs(errors_.got()[i])));
    }
    got_ = gather(errors_.got());
    right_ = gather(errors_.expected());
  }

  bool has_enough() const { return positions_.size() >= kLeastElementsForFit; }

  void add_scale(std::vector<Hypothesis>& all) const {
    const bool is_one_row =
        evidence_.is_local() && std::ssize(got_) <= evidence_.spec().row_width();
    if (!problem_.variant->has_param("scale") || is_one_row) {
      return;
    }
    const double given = problem_.params.real("scale");
    const double scale = refine("scale", given);
    if (explains(answer_with("scale", scale))) {
      const double ratio = scale / given;
      const int digits = std::abs(ratio - 1) < 0.005 ? 5 : 3;  // so that it never reads as 1
      all.push_back({"scale",
                     fmt::format("the output matches a scale {:.{}g} times the case's ({:+.2g}%)",
                                 ratio, digits, 100 * (ratio - 1)),
                     reading_with("scale", scale), focus_.outputs});
    }
  }

  void add_softcap(std::vector<Hypothesis>& all) const {
    if (!problem_.variant->has_param("softcap") || problem_.params.real("softcap") <= 0) {
      return;
    }
    const double given = problem_.params.real("softcap");
    const double cap = roundest("softcap", refine("softcap", given));
    if (explains(answer_with("softcap", cap))) {
      all.push_back(
          {"softcap",
           fmt::format("the output matches another softcap: {:.5g}, not {:.5g}", cap, given),
           reading_with("softcap", cap), focus_.outputs});
    }
  }

  void add_factor(std::vector<Hypothesis>& all) const {
    const double factor = 1 + step_along(right_, right_);
    std::vector<double> scaled = right_;
    std::ranges::transform(scaled, scaled.begin(), [&](double x) { return x * factor; });
    if (!std::isnormal(factor) || !explains(scaled)) {
      return;
    }
    std::vector<double> values(evidence_.errors.got().begin(), evidence_.errors.got().end());
    std::ranges::transform(values, values.begin(), [&](double x) { return x / factor; });
    all.push_back({"factor",
                   fmt::format("{} is the right one times {:.4g}",
                               evidence_.output == "out" ? "the output" : evidence_.output, factor),
                   problem_.to_case(), with_values(evidence_, values),
                   is_within_truncation(factor, problem_)});
  }

  void add_rope_base(const std::string& param, std::vector<Hypothesis>& all) const {
    const double base = roundest(param, refine(param, scan_bases(param)));
    if (explains(answer_with(param, base))) {
      const std::string given = problem_.find("inv_freq") != nullptr
                                    ? "the frequencies in inv_freq"
                                    : fmt::format("{:.10g}", problem_.params.real(param));
      all.push_back({param,
                     fmt::format("the output matches another RoPE base: {}={:.10g}, not {}", param,
                                 base, given),
                     reading_with(param, base), focus_.outputs});
    }
  }

 private:
  std::vector<double> gather(std::span<const double> values) const {
    std::vector<double> gathered;
    gathered.reserve(positions_.size());
    for (size_t i = 0; i < positions_.size(); ++i) {
      gathered.push_back(values[positions_[i]] / sigmas_[i]);
    }
    return gathered;
  }

  Case reading_with(const std::string& param, double value) const {
    const auto for_fits = suite_for(problem_.variant->name).for_fits;
    Case reading = for_fits != nullptr ? for_fits(problem_) : problem_.to_case();
    reading.params = reading.params.with_real(param, value);
    return reading;
  }

  std::vector<double> answer_with(const std::string& param, double value) const {
    Expectation expectation(oracle_part(validate(reading_with(param, value)), focus_.part),
                            /*digits50_work=*/0);
    return gather(expectation.outputs().at(evidence_.output).values());
  }

  double residual(const std::vector<double>& answer) const {
    double sum = 0;
    for (size_t i = 0; i < got_.size(); ++i) {
      sum += std::pow(got_[i] - answer[i], 2);
    }
    return sum;
  }

  bool explains(const std::vector<double>& answer) const {
    return residual(answer) < kMostLeftByFit * residual(right_);
  }

  // How far from `answer` along `slope` the result lies.
  double step_along(const std::vector<double>& answer, const std::vector<double>& slope) const {
    double along = 0;
    double length = 0;
    for (size_t i = 0; i < got_.size(); ++i) {
      along += slope[i] * (got_[i] - answer[i]);
      length += slope[i] * slope[i];
    }
    return along / length;
  }

  // Gauss-Newton on the logarithm of a parameter.
  double refine(const std::string& param, double value) const {
    constexpr int kSteps = 8;
    constexpr double kNudge = 1e-6;
    for (int i = 0; i < kSteps && !is_past(deadline_); ++i) {
      const std::vector<double> here = answer_with(param, value);
      std::vector<double> slope = answer_with(param, value * (1 + kNudge));
      std::ranges::transform(slope, here, slope.begin(),
                             [](double there, double x) { return (there - x) / kNudge; });
      const double step = step_along(here, slope);
      if (!std::isfinite(step)) {
        break;
      }
      value *= std::exp(std::clamp(step, -1.0, 1.0));
    }
    return value;
  }

  double best_of(const std::string& param, const std::vector<double>& values) const {
    std::pair<double, double> best = {INFINITY, values.front()};
    for (size_t i = 0; i < values.size() && !is_past(deadline_); ++i) {
      best = std::min(best, {residual(answer_with(param, values[i])), values[i]});
    }
    return best.second;
  }

  // The fast pairs wrap around, so a descent finds the base only from close by. The slow pairs lead
  // there: round numbers from 100 to 50 million first, then ever finer steps.
  double scan_bases(const std::string& param) const {
    std::vector<double> bases = {problem_.params.real(param)};
    for (int exponent = 2; exponent <= 7; ++exponent) {
      for (const double digit : {1, 2, 5}) {
        bases.push_back(digit * std::pow(10, exponent));
      }
    }
    double base = best_of(param, bases);
    for (const double step : {0.15, 0.03, 0.006}) {
      bases.clear();
      for (const int steps : {0, -1, 1, -2, 2, -3, 3}) {
        bases.push_back(base * std::exp(steps * step));
      }
      base = best_of(param, bases);
    }
    return base;
  }

  // With as few digits as fit about as well.
  double roundest(const std::string& param, double value) const {
    constexpr int kMostDigits = 5;
    const double tolerated =
        residual(answer_with(param, value)) + static_cast<double>(got_.size()) / 4;
    for (int digits = 1; digits <= kMostDigits; ++digits) {
      const double rounded = std::stod(fmt::format("{:.{}g}", value, digits));
      if (residual(answer_with(param, rounded)) <= tolerated) {
        return rounded;
      }
    }
    return value;
  }

  const Evidence& evidence_;
  const Problem& problem_;
  Witness focus_;
  JudgedResult judged_result_;
  Errors errors_;
  std::vector<int64_t> positions_;
  Deadline deadline_;
  std::vector<double> sigmas_;
  std::vector<double> got_;
  std::vector<double> right_;
};

}  // namespace

bool is_within_truncation(double factor, const Problem& problem) {
  // A softmax in 16 bits converts only its weights and its output.
  const bool has_two = problem.variant->name == "softmax" && byte_size(problem.storage) == 2 &&
                       !problem.has_gradients();
  // Truncations in a row each lose up to a unit on average, in storage or in TF32.
  const double most_lost = (has_two ? 2 : 3) * std::max(format_of(problem.storage).unit, 0x1p-11);
  return factor < 1 && factor > 1 - most_lost;
}

std::optional<std::vector<Hypothesis>> fitted_readings(const Evidence& evidence,
                                                       const Contract& contract,
                                                       Deadline deadline) {
  const Fitter fitter(evidence, contract, deadline);
  if (!fitter.has_enough()) {
    return std::nullopt;
  }
  std::vector<Hypothesis> all;
  try {
    fitter.add_scale(all);
    fitter.add_factor(all);
    fitter.add_softcap(all);
    for (const std::string& param : evidence.witness.problem.params.names()) {
      if (param == "base" || param.ends_with("rope_base")) {
        fitter.add_rope_base(param, all);
      }
    }
  } catch (const InputError&) {
    // A fit that leaves a parameter's range explains nothing.
  }
  return all;
}

}  // namespace attncheck
