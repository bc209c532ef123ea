#include "properties/diagnosis/evidence.h"

#include <algorithm>

#include "judge/local_grade.h"
#include "judge/scale_drift.h"
#include "properties/diagnosis/extent.h"

namespace attncheck {
namespace {

std::string first_wrong_output(const Judgement& judgement) {
  for (const OutputScore& score : judgement.scores) {
    if (score.over_budget > 0) {
      return score.output;
    }
  }
  return judgement.symptom.empty() ? "out" : judgement.symptom;
}

Clues clues_of(const Evidence& evidence, const Contract& contract) {
  Clues clues{.graded = evidence.witness.grading != Grading::off};
  const auto score =
      std::ranges::find(evidence.judgement.scores, evidence.output, &OutputScore::output);
  if (!clues.graded || score->over_budget > 0) {
    return clues;
  }
  Expectation& expectation = evidence.judged_result.expectation();
  const Problem& part = expectation.problem();
  const Errors& errors = evidence.errors;
  const TensorSpec& spec = errors.spec();
  if (score->local && score->local->grade > score->local->limit) {
    const ScoredOutput scored = score_output(spec, errors.got(), errors.expected(),
                                             expectation.allowances(contract).outputs.at(spec.name),
                                             contract.for_storage(part.storage),
                                             row_filter(part, spec, evidence.witness.part.rows));
    if (const auto worst =
            worst_local_grade(part, spec, scored, independence_of(expectation, spec, contract))) {
      clues.groups.push_back(in_whole_case(worst->place, part, spec));
    }
  } else if (spec.name == "out" && !score->grade_is_high()) {
    for (const ScaleDrift& drift : find_scale_drifts(expectation, errors.got(), contract)) {
      Place head = whole_of(spec);
      head[*spec.axis_of(head_dim(part))] = {{drift.head, drift.head + 1}};
      clues.groups.push_back(in_whole_case(head, part, spec));
    }
  }
  return clues;
}

std::optional<Range> overlap(const std::optional<Range>& limit, Range range) {
  return limit ? Range{std::max(limit->begin, range.begin), std::min(limit->end, range.end)}
               : range;
}

}  // namespace

JudgedResult::JudgedResult(const Witness& witness)
    : expectation_(witness.expectation
                       ? witness.expectation
                       : std::make_shared<Expectation>(oracle_part(witness.problem, witness.part),
                                                       /*digits50_work=*/0, witness.copies)),
      outputs_(result_part(expectation_->problem(), witness.outputs)),
      options_{witness.grading, /*find_tightest=*/false, witness.part.rows} {}

Judgement JudgedResult::under(const Contract& contract) const {
  return judge(*expectation_, outputs_, contract, options_);
}

Errors JudgedResult::errors(const std::string& output, const Contract& contract) const {
  return {*expectation_, outputs_, output, contract, options_};
}

Evidence::Evidence(Witness failed, const Contract& contract)
    : witness(std::move(failed)),
      judged_result(witness),
      judgement(judged_result.under(contract)),
      output(first_wrong_output(judgement)),
      errors(judged_result.errors(output, contract)),
      place(locate_errors(errors, whole_of(spec()), clues_of(*this, contract))),
      worst(errors.got().empty() ? Shape() : errors.index_of(errors.worst_position(place))) {}

Witness Evidence::around(const Place& some) const {
  Witness part = {witness.problem, witness.outputs, witness.grading, witness.part};
  if (witness.problem.has_gradients()) {
    return part;
  }
  if (const auto axis = spec().axis_of(head_dim(part.problem))) {
    part.part.heads = overlap(part.part.heads, {some[*axis].front().begin, some[*axis].back().end});
  }
  if (const auto axis = spec().axis_of("Lq")) {
    part.part.rows = overlap(part.part.rows, {some[*axis].front().begin, some[*axis].back().end});
  }
  return part;
}

Witness Evidence::focused() const {
  constexpr int64_t kFocusRows = 32;
  Place near = place;
  if (const auto axis = spec().axis_of(head_dim(witness.problem))) {
    near[*axis] = {{worst[*axis], worst[*axis] + 1}};
  }
  if (const auto axis = spec().axis_of("Lq")) {
    const Range rows = {place[*axis].front().begin, place[*axis].back().end};
    const int64_t first = std::max(rows.begin, std::min(worst[*axis], rows.end - kFocusRows));
    near[*axis] = {{first, std::min(first + kFocusRows, rows.end)}};
  }
  return around(near);
}

Place in_whole_case(Place place, const Problem& part, const TensorSpec& output) {
  for (size_t axis = 0; axis < place.size(); ++axis) {
    for (Range& run : place[axis]) {
      const int64_t first = part.first_along(output.axes[axis]);
      run = {first + run.begin, first + run.end};
    }
  }
  return place;
}

Level level_outside(const Errors& errors, const TensorSpec& whole, const Place& place) {
  return level_between(errors.level(whole_of(whole)), errors.level(place));
}

Place with_whole_rows(Place place, const TensorSpec& output) {
  if (!place.empty() && output.axes.back() != "Lq") {
    place.back() = whole_of(output).back();
  }
  return place;
}

}  // namespace attncheck
