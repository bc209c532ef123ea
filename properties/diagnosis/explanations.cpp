#include "properties/diagnosis/explanations.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "judge/common_factor.h"
#include "judge/score.h"
#include "properties/diagnosis/extent.h"
#include "properties/diagnosis/hypotheses.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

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

// A file in f32 that holds 16-bit values throughout was most likely widened on saving.
std::optional<std::string> narrower_type(const Evidence& evidence, const Contract& contract) {
  const Witness& witness = evidence.witness;
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    if (byte_size(dtype) >= byte_size(witness.problem.storage) ||
        !holds_only(evidence.judged_result.outputs().at("out"), dtype)) {
      continue;
    }
    const std::string start = fmt::format("the case is {} but the output holds only {} values",
                                          name_of(witness.problem.storage), name_of(dtype));
    if (input_bytes(witness.problem) > kMostCopiedBytes) {
      return fmt::format("{}: if it was widened on saving, pass --dtype {}", start, name_of(dtype));
    }
    try {
      const Problem narrow = with_types(witness.problem, {dtype});
      const JudgedResult judged_result({narrow, witness.outputs, witness.grading, witness.part});
      if (judged_result.under(contract).outcome == Outcome::pass) {
        return fmt::format("{0}, and it is right for {1}: pass --dtype {1}", start, name_of(dtype));
      }
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

// Another reading has other expected errors, which moves a grade a little.
bool is_no_worse(const Level& now, const Level& before) {
  return now.grade() <= 1.2 * before.grade() + 0.02;
}

// A reading with wider expected errors can grade well without coming close to the result.
bool is_much_nearer(const Errors& now, const Errors& before, const Place& place) {
  constexpr double kMostLeft = 0.25;
  const auto squared_error = [&](const Errors& errors) {
    double sum = 0;
    for (const int64_t i : errors.positions(place)) {
      const double error = errors.got()[i] - errors.expected()[i];
      sum += same_value(errors.got()[i], errors.expected()[i]) ? 0 : error * error;
    }
    return sum;
  };
  return !(squared_error(now) > kMostLeft * squared_error(before));
}

// Nothing unless its place is a part of the output, and holds all that is wrong.
std::optional<CommonFactor> sole_factor(const Evidence& evidence, const Contract& contract) {
  Expectation& expectation = evidence.judged_result.expectation();
  const Errors& errors = evidence.errors;
  auto found = find_common_factor(expectation, errors.spec(), errors.got(), contract,
                                  evidence.witness.part.rows);
  if (!found) {
    return std::nullopt;
  }
  found->place = in_whole_case(found->place, expectation.problem(), errors.spec());
  const Level rest = level_outside(errors, evidence.spec(), found->place);
  const bool is_sole = rest.elements > 0 && rest.wrong == 0 && rest.grade() <= kCleanGrade;
  return is_sole ? found : std::nullopt;
}

// One hypothesis about one witness.
class Confirmation {
 public:
  Confirmation(const Evidence& evidence, const Hypothesis& hypothesis, const Contract& contract)
      : evidence_(evidence),
        outputs_(hypothesis.outputs),
        contract_(contract),
        reading_(validate(hypothesis.reading)),
        rows_(with_whole_rows(evidence.place, evidence.spec())) {
    require_result_fits(reading_, outputs_);
    keeps_axes_ = outputs_.contains(evidence.output) &&
                  outputs_.at(evidence.output).shape() == evidence.spec().shape;
  }

  bool survives_focus() const {
    Part focus = evidence_.focused().part;
    if (keeps_axes_) {
      // So few rows can have a high grade by chance.
      constexpr double kLenientGrade = 4;
      return is_right(level_in(rows_, focus), kLenientGrade);
    }
    // Under another layout the worst head and row trade places.
    focus = {focus.rows ? std::optional(Range{0, 1}) : std::nullopt, Range{0, 1}};
    return judged_result_of(focus).under(contract_).outcome != Outcome::fail;
  }

  // A wrong number may pass where it matters little, so a fit must leave the rest as good as it
  // was.
  bool holds_everywhere(bool is_fit) const {
    const JudgedResult judged_result = judged_result_of(evidence_.witness.part);
    if (judged_result.under(contract_).outcome != Outcome::pass) {
      return false;
    }
    const auto rest = [&](const Errors& errors) {
      return level_outside(errors, evidence_.spec(), rows_);
    };
    return !is_fit || !evidence_.is_local() ||
           is_no_worse(rest(judged_result.errors(evidence_.output, contract_)),
                       rest(evidence_.errors));
  }

  // The wrong heads with all their rows, or else the wrong rows.
  std::optional<Place> holds_locally() const {
    // Some hypothesis fits any few elements.
    constexpr int64_t kLeastElements = 16;
    // Correct kernels grade up to 1.3. A part that barely failed must not pass by barely improving.
    constexpr double kConvincingGrade = 1.5;
    if (!keeps_axes_ || !evidence_.is_local()) {
      return std::nullopt;
    }
    Place heads = rows_;
    if (const auto axis = evidence_.spec().axis_of(row_dim(reading_))) {
      heads[*axis] = whole_of(evidence_.spec())[*axis];
    }
    const JudgedResult judged_result = judged_result_of(evidence_.around(heads).part);
    const Errors errors = judged_result.errors(evidence_.output, contract_);
    const Level level = errors.level(rows_);
    if (level.elements < kLeastElements || !is_right(level, kConvincingGrade) ||
        2 * level.grade() > evidence_.errors.level(rows_).grade() ||
        !is_much_nearer(errors, evidence_.errors, rows_)) {
      return std::nullopt;
    }
    const Level wider = errors.level(heads);
    const Level rest_before =
        level_between(evidence_.errors.level(heads), evidence_.errors.level(rows_));
    const bool holds_wider =
        wider.wrong == 0 && is_no_worse(level_between(wider, level), rest_before);
    return holds_wider ? heads : rows_;
  }

 private:
  JudgedResult judged_result_of(const Part& part) const {
    return JudgedResult({reading_, outputs_, evidence_.witness.grading, part});
  }

  Level level_in(const Place& place, const Part& part) const {
    return judged_result_of(part).errors(evidence_.output, contract_).level(place);
  }

  bool is_right(const Level& level, double most_grade) const {
    return level.wrong == 0 &&
           (evidence_.witness.grading == Grading::off || level.grade() <= most_grade);
  }

  const Evidence& evidence_;
  const TensorMap& outputs_;
  const Contract& contract_;
  Problem reading_;
  Place rows_;
  bool keeps_axes_ = false;
};

// For each witness its hypotheses, or nothing if it is too small to have any of this sort.
using Options = std::vector<std::optional<std::vector<Hypothesis>>>;

class Investigation {
 public:
  Investigation(const std::vector<Evidence>& cases, const Contract& contract, Deadline deadline)
      : cases_(cases), contract_(contract), deadline_(deadline) {}

  // One that holds everywhere goes before one that holds in a part.
  std::optional<Explanation> common(const Options& options, bool are_fits) const {
    const auto first =
        std::ranges::find_if(options, [](const auto& own) { return own.has_value(); });
    std::optional<Explanation> local;
    for (size_t i = 0; first != options.end() && i < (*first)->size(); ++i) {
      const Hypothesis& hypothesis = (**first)[i];
      Explanation explanation{hypothesis.text, {}, hypothesis.within_truncation};
      for (size_t c = 0; c < cases_.size(); ++c) {
        const auto reach = options[c] ? reach_of(hypothesis.kind, *options[c], c, are_fits)
                                      : Reach{whole_of(cases_[c].spec())};
        if (!reach) {
          break;
        }
        explanation.places.push_back(reach->place);
        explanation.is_partial = explanation.is_partial || reach->is_partial;
      }
      if (explanation.places.size() < cases_.size()) {
        continue;
      }
      explanation.places.resize(are_fits ? cases_.size() : 0);
      if (!explanation.is_partial) {
        return explanation;
      }
      explanation.text = "in the wrong part, " + explanation.text;
      local = local ? local : explanation;
    }
    return local;
  }

 private:
  struct Reach {
    Place place;
    bool is_partial = false;
  };

  std::optional<Reach> reach_of(const std::string& kind, const std::vector<Hypothesis>& own,
                                size_t witness, bool is_fit) const {
    for (const Hypothesis& hypothesis : own) {
      if (hypothesis.kind != kind || is_past(deadline_)) {
        continue;
      }
      try {
        const Confirmation confirmation(cases_[witness], hypothesis, contract_);
        if (!confirmation.survives_focus()) {
          continue;
        }
        if (confirmation.holds_everywhere(is_fit)) {
          return Reach{whole_of(cases_[witness].spec())};
        }
        if (const auto place = confirmation.holds_locally()) {
          return Reach{*place, /*is_partial=*/true};
        }
      } catch (const InputError&) {
        continue;
      }
    }
    return std::nullopt;
  }

  const std::vector<Evidence>& cases_;
  const Contract& contract_;
  Deadline deadline_;
};

}  // namespace

std::optional<Explanation> explain_by_common_factor(const std::vector<Evidence>& cases,
                                                    const Contract& contract) {
  Explanation explanation{.is_partial = true};
  for (const Evidence& evidence : cases) {
    const auto found = sole_factor(evidence, contract);
    if (!found || evidence.output != cases[0].output) {
      return std::nullopt;
    }
    explanation.places.push_back(found->place);
    explanation.text = fmt::format("in the wrong part, {} is the right one times {:.3g}",
                                   evidence.output, found->factor);
  }
  return explanation;
}

std::optional<Explanation> explain_outputs(const std::vector<Evidence>& cases,
                                           const Contract& contract, Deadline deadline) {
  const auto is_widened = [&](const Evidence& evidence) {
    return narrower_type(evidence, contract).has_value();
  };
  if (const auto text = narrower_type(cases[0], contract);
      text && std::all_of(cases.begin() + 1, cases.end(), is_widened)) {
    return Explanation{*text};
  }
  const Investigation investigation(cases, contract, deadline);
  Options options;
  for (const Evidence& evidence : cases) {
    options.emplace_back(other_readings(evidence));
  }
  if (auto explanation = investigation.common(options, /*are_fits=*/false)) {
    return explanation;
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    options[i] = fitted_readings(cases[i], contract, deadline);
  }
  return investigation.common(options, /*are_fits=*/true);
}

}  // namespace attncheck
