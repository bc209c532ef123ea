#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "core/error.h"
#include "core/layout.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

// Each attempt is a run of the oracle, and a diagnosis is worth only so much waiting.
constexpr std::chrono::seconds kTimeLimit(20);

struct Hypothesis {
  std::string kind;  // equal for the same explanation of different witnesses
  std::string text;
  Case reading;
  TensorMap outputs;
};

Judgement judge_part(const Problem& problem, const TensorMap& outputs, const Part& part,
                     const Contract& contract, Grading grading) {
  Expectation expectation(oracle_part(problem, part), /*digits50_work=*/0);
  return judge(expectation, result_part(expectation.problem(), outputs), contract,
               {grading, /*find_tightest=*/false, part.rows});
}

// The same bytes, read as if the second and third axes were stored the other way round.
Tensor misread(const Tensor& tensor, bool as_sequence_first) {
  const Tensor swapped = tensor.swap_axes(1, 2);
  return as_sequence_first ? tensor.reshape(swapped.shape()).swap_axes(1, 2)
                           : swapped.reshape(tensor.shape());
}

bool holds_only(const Tensor& tensor, DType dtype) {
  return !find_element(tensor, [&](double x) { return !std::isnan(x) && round_to(dtype, x) != x; });
}

int64_t input_bytes(const Problem& problem) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : problem.inputs) {
    bytes += tensor.byte_count();
  }
  return bytes;
}

class Investigation {
 public:
  Investigation(const Witness& witness, const Contract& contract)
      : witness_(witness), problem_(witness.problem), contract_(contract), focus_(witness.part) {
    // Hypotheses are first tried on the worst head and a few rows, where the oracle is quick.
    constexpr int64_t kFocusRows = 32;
    const Judgement judgement =
        judge_part(problem_, witness.outputs, witness.part, contract, witness.grading);
    const Shape& worst = worst_ = judgement.scores.front().worst_index;
    if (row_dim(problem_) == "Lq" && !worst.empty()) {
      const Range rows = witness.part.rows.value_or(Range{0, problem_.dim("Lq")});
      const int64_t first = std::max(rows.begin, std::min(worst[2], rows.end - kFocusRows));
      focus_ = {Range{first, std::min(first + kFocusRows, rows.end)},
                Range{worst[1], worst[1] + 1}};
    }
  }

  // Most specific first.
  std::vector<Hypothesis> hypotheses() const {
    std::vector<Hypothesis> all;
    const auto add = [&](const std::string& what, const Case& reading, const TensorMap& outputs) {
      all.push_back({what, "the output matches " + what, reading, outputs});
    };
    add_empty_rows(all);
    const auto conventions = suite_for(problem_.variant->name).conventions;
    for (const Convention& convention : conventions ? conventions(problem_) : Conventions()) {
      add(convention.description, convention.reading, witness_.outputs);
    }
    for (const TensorSpec& spec : problem_.input_specs) {
      if (spec.optional) {
        add(fmt::format("the case without '{}': it ignores that input", spec.name),
            without_inputs(problem_, {spec.name}), witness_.outputs);
      }
    }
    if (problem_.variant->per_head) {
      add_layouts(add);
    }
    add_fitted_scale(all);
    add_output_factor(all);
    return all;
  }

  bool confirms(const Hypothesis& hypothesis) const {
    try {
      const Problem reading = validate(hypothesis.reading);
      require_result_fits(reading, hypothesis.outputs);
      const auto outcome = [&](const Part& part) {
        return judge_part(reading, hypothesis.outputs, part, contract_, witness_.grading).outcome;
      };
      return outcome(focus_in(reading)) != Outcome::fail && outcome(witness_.part) == Outcome::pass;
    } catch (const InputError&) {
      return false;
    }
  }

  // A file in f32 that holds 16-bit values throughout was most likely widened on saving.
  std::optional<std::string> narrower_type() const {
    for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
      if (byte_size(dtype) >= byte_size(problem_.storage) ||
          !holds_only(judged_out(witness_.outputs), dtype)) {
        continue;
      }
      if (input_bytes(problem_) > kMostCopiedBytes) {
        return fmt::format(
            "the case is {0} but the output holds only {1} values: if it was widened on saving, "
            "pass --dtype {1}",
            name_of(problem_.storage), name_of(dtype));
      }
      try {
        const Problem narrow = with_types(problem_, {dtype});
        if (judge_part(narrow, witness_.outputs, witness_.part, contract_, witness_.grading)
                .outcome == Outcome::pass) {
          return fmt::format(
              "the case is {0} but the output holds only {1} values, and it is right for {1}: "
              "pass --dtype {1}",
              name_of(problem_.storage), name_of(dtype));
        }
      } catch (const InputError&) {
        continue;
      }
    }
    return std::nullopt;
  }

  bool meets(const Contract& contract) const {
    return judge_part(problem_, witness_.outputs, witness_.part, contract, witness_.grading)
               .outcome == Outcome::pass;
  }

 private:
  // Under another layout the worst head and row trade places.
  Part focus_in(const Problem& reading) const {
    const bool same_axes = reading.output_specs[0].shape == problem_.output_specs[0].shape;
    return same_axes || !focus_.heads ? focus_ : Part{Range{0, 1}, Range{0, 1}};
  }

  // A view, since the rest may be most of a big dump.
  Tensor judged_out(const TensorMap& outputs) const {
    return result_part(oracle_part(problem_, witness_.part), outputs).at("out");
  }

  template <class Add>
  void add_layouts(const Add& add) const {
    TensorMap outputs = witness_.outputs;
    const Tensor out = outputs.at("out");
    Case reading = problem_.to_case();
    for (auto& [name, tensor] : reading.inputs) {
      tensor = Layout::parse({"bshd"}).convert(name, tensor, /*variant_has_heads=*/true);
    }
    add("the layout with sequence and heads exchanged: try --layout bshd", reading,
        {{"out", out.swap_axes(1, 2)}});
    for (const bool as_sequence_first : {true, false}) {
      outputs["out"] = misread(out, as_sequence_first);
      add("an `out` stored with sequence and heads exchanged: try --layout out=bshd",
          problem_.to_case(), outputs);
    }
  }

  bool worst_row_sees_no_key() const {
    const auto hidden_by = suite_for(problem_.variant->name).hidden_by;
    bool sees_none = hidden_by != nullptr && !worst_.empty();
    for (int64_t key = 0; sees_none && key < problem_.input("v").dim(-2); ++key) {
      sees_none = hidden_by(problem_, worst_, key).has_value();
    }
    return sees_none;
  }

  void add_empty_rows(std::vector<Hypothesis>& all) const {
    if (!worst_row_sees_no_key()) {
      return;
    }
    Expectation expectation(oracle_part(problem_, witness_.part), /*digits50_work=*/0);
    const std::vector<double> right = expectation.outputs().at("out").values();
    std::vector<double> values = judged_out(witness_.outputs).values();
    const int64_t width = problem_.dim("Dv");
    for (int64_t row = 0; row < std::ssize(values); row += width) {
      if (std::count(&right[row], &right[row] + width, 0.0) == width) {
        std::fill_n(&values[row], width, 0.0);
      }
    }
    all.push_back({"empty rows", "out is right except in rows that see no key, which should be 0",
                   problem_.to_case(), with_judged_out(values)});
  }

  // A result whose `out` holds these values in the part that is judged.
  TensorMap with_judged_out(const std::vector<double>& values) const {
    TensorMap outputs = {{"out", Tensor::zeros(DType::f64, witness_.outputs.at("out").shape())}};
    judged_out(outputs).assign(values);
    return outputs;
  }

  std::vector<double> focused_out(const Problem& problem) const {
    return Expectation(oracle_part(problem, focus_), /*digits50_work=*/0)
        .outputs()
        .at("out")
        .values();
  }

  std::vector<double> focused_result() const {
    return result_part(oracle_part(problem_, focus_), witness_.outputs).at("out").values();
  }

  // One number fits any few elements, so a fit needs this many to mean something.
  static constexpr size_t kLeastForFit = 16;

  // Gauss-Newton on the logarithm of the scale.
  void add_fitted_scale(std::vector<Hypothesis>& all) const {
    constexpr int kSteps = 8;
    constexpr double kNudge = 1e-4;
    const std::vector<double> got = focused_result();
    if (!problem_.variant->has_param("scale") || got.size() < kLeastForFit) {
      return;
    }
    const auto scaled = [&](double factor) {
      Case reading = problem_.to_case();
      reading.params = reading.params.with_real("scale", problem_.params.real("scale") * factor);
      return reading;
    };
    double factor = 1;
    for (int step = 0; step < kSteps; ++step) {
      const std::vector<double> here = focused_out(validate(scaled(factor)));
      const std::vector<double> there = focused_out(validate(scaled(factor * (1 + kNudge))));
      double along = 0;
      double length = 0;
      for (size_t i = 0; i < got.size(); ++i) {
        const double slope = (there[i] - here[i]) / kNudge;
        along += slope * (got[i] - here[i]);
        length += slope * slope;
      }
      if (!std::isfinite(along / length)) {
        return;
      }
      factor *= std::exp(std::clamp(along / length, -1.0, 1.0));
    }
    all.push_back({"scale",
                   fmt::format("the output matches a scale {:.3g} times the case's ({:+.2g}%)",
                               factor, 100 * (factor - 1)),
                   scaled(factor), witness_.outputs});
  }

  void add_output_factor(std::vector<Hypothesis>& all) const {
    const std::vector<double> got = focused_result();
    const std::vector<double> right = focused_out(problem_);
    const double factor = std::inner_product(got.begin(), got.end(), right.begin(), 0.0) /
                          std::inner_product(right.begin(), right.end(), right.begin(), 0.0);
    if (got.size() < kLeastForFit || !std::isnormal(factor)) {
      return;
    }
    std::vector<double> values = judged_out(witness_.outputs).values();
    std::ranges::transform(values, values.begin(), [&](double x) { return x / factor; });
    TensorMap outputs = witness_.outputs;
    outputs["out"] = with_judged_out(values).at("out");
    all.push_back({"factor", fmt::format("the output is the right one times {:.4g}", factor),
                   problem_.to_case(), outputs});
  }

  const Witness& witness_;
  const Problem& problem_;
  const Contract& contract_;
  Part focus_;
  Shape worst_;
};

std::optional<std::string> common_hypothesis(const std::vector<Investigation>& cases) {
  const auto deadline = Clock::now() + kTimeLimit;
  std::vector<std::vector<Hypothesis>> options;
  options.reserve(cases.size());
  for (const Investigation& investigation : cases) {
    options.push_back(investigation.hypotheses());
  }
  // A fit is best on the witness with the most data, and too small a witness has none to offer.
  const auto is_fit = [](const Hypothesis& h) { return h.kind == "scale" || h.kind == "factor"; };
  for (size_t first = 0; first < cases.size(); ++first) {
    for (const Hypothesis& hypothesis : options[first]) {
      if (Clock::now() > deadline || (first > 0 && !is_fit(hypothesis)) ||
          !cases[first].confirms(hypothesis)) {
        continue;
      }
      bool explains_all = true;
      for (size_t i = 0; i < cases.size() && explains_all; ++i) {
        const auto same_kind = [&](const Hypothesis& other) {
          return other.kind == hypothesis.kind;
        };
        const auto confirms = [&](const Hypothesis& other) {
          return same_kind(other) && cases[i].confirms(other);
        };
        explains_all = i == first || std::ranges::any_of(options[i], confirms) ||
                       (is_fit(hypothesis) && std::ranges::none_of(options[i], same_kind));
      }
      if (explains_all) {
        return hypothesis.text;
      }
    }
  }
  return std::nullopt;
}

Witness without_gradients(Witness witness) {
  witness.problem = witness.problem.forward();
  std::erase_if(witness.outputs, [](const auto& output) { return is_gradient(output.first); });
  return witness;
}

}  // namespace

std::string rounds_too_much(std::string_view who, const Contract& claimed, const Contract& met) {
  return fmt::format(
      "{0} rounds more than {1} allows, and no more than {2} does: if that is intended, pass "
      "--precision {2}",
      who, claimed.name(), met.name());
}

std::optional<std::string> find_explanation(const std::vector<Witness>& witnesses,
                                            const Contract& contract) {
  if (witnesses.empty()) {
    return std::nullopt;
  }
  if (std::ranges::any_of(witnesses, &Problem::has_gradients, &Witness::problem)) {
    std::vector<Witness> forward;
    std::ranges::transform(witnesses, std::back_inserter(forward), without_gradients);
    std::erase_if(forward, [&](const Witness& w) {
      return judge_part(w.problem, w.outputs, w.part, contract, w.grading).outcome != Outcome::fail;
    });
    return forward.empty() ? explain_gradients(witnesses, contract)
                           : find_explanation(forward, contract);
  }
  std::vector<Investigation> cases;
  cases.reserve(witnesses.size());
  for (const Witness& witness : witnesses) {
    cases.emplace_back(witness, contract);
  }
  auto narrower = cases[0].narrower_type();
  if (narrower && std::ranges::all_of(cases, [](const Investigation& i) {
        return i.narrower_type().has_value();
      })) {
    return narrower;
  }
  if (auto text = common_hypothesis(cases)) {
    return text;
  }
  for (const Contract& looser : Contract::ladder(witnesses[0].problem.storage)) {
    if (std::ranges::all_of(cases, [&](const Investigation& i) { return i.meets(looser); })) {
      return rounds_too_much("it", contract, looser);
    }
  }
  return std::nullopt;
}

}  // namespace attncheck
