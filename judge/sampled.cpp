#include "judge/sampled.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "core/problem.h"
#include "core/variant.h"
#include "judge/local_grade.h"
#include "judge/places.h"
#include "judge/reasons.h"
#include "judge/score.h"

namespace attncheck {
namespace {

// Nothing is known of the axes, so places are named by position.
const Problem& problem_without_a_schema() {
  static const Variant variant = {};
  static const Problem problem = {.variant = &variant};
  return problem;
}

TensorSpec spec_of_sampled(const SampledOutput& output) {
  return {.name = output.name,
          .axes = Names(output.shape.size()),
          .shape = output.shape,
          .dtype = output.dtype};
}

OutputScore score_sampled(const SampledOutput& output, bool graded) {
  const TensorSpec spec = spec_of_sampled(output);
  // The precision only decides whether a bias is taken, which a sampled allowance rules out.
  const ScoredOutput scored = score_output(spec, output.got, output.expected, output.allowance,
                                           Contract::strict().for_storage(DType::f32));
  OutputScore score = scored.score;
  if (!graded) {
    score.grade.reset();
    return score;
  }
  const Independence independence = {.rows = output.allowance.independent_rows,
                                     .rows_per_head = static_cast<double>(spec.row_width()),
                                     .rough_sigma = true};
  if (const auto worst =
          worst_local_grade(problem_without_a_schema(), spec, scored, independence)) {
    score.local = worst->grade;
  }
  return score;
}

Runs runs_of_marks(const std::vector<bool>& marks) {
  Runs runs;
  for (int64_t index = 0; index < std::ssize(marks); ++index) {
    if (!marks[index]) {
      continue;
    }
    if (runs.empty() || runs.back().end != index) {
      runs.push_back({index, index});
    }
    ++runs.back().end;
  }
  return runs;
}

// The indices along each axis at which some element is past its budget.
std::string place_of_misses(const SampledOutput& output) {
  std::vector<std::vector<bool>> marks;
  for (const int64_t size : output.shape) {
    marks.emplace_back(size);
  }
  const Shape strides = row_major_strides(output.shape);
  for (int64_t i = 0; i < std::ssize(output.got); ++i) {
    if (error_share(output.got[i], output.expected[i], output.allowance.budget[i]) > 1) {
      for (size_t axis = 0; axis < marks.size(); ++axis) {
        marks[axis][i / strides[axis] % output.shape[axis]] = true;
      }
    }
  }
  Place place;
  for (const std::vector<bool>& along : marks) {
    const Runs runs = runs_of_marks(along);
    // Scattered misses say nothing about this axis.
    constexpr size_t kMostTellingRuns = 4;
    place.push_back(runs.size() > kMostTellingRuns ? Runs{{0, std::ssize(along)}} : runs);
  }
  return describe_place(problem_without_a_schema(), spec_of_sampled(output), place);
}

// Some gradients are 0 by symmetry, so all of them count together, and so do the other outputs.
void require_sampled_information(Judgement& judgement) {
  for (const bool gradients : {false, true}) {
    int64_t inexact = 0;
    int64_t uninformative = 0;
    for (const OutputScore& score : judgement.scores) {
      if (is_gradient(score.output) == gradients) {
        inexact += score.elements - score.exact;
        uninformative += score.uninformative;
      }
    }
    if (2 * uninformative > inexact) {
      judgement.outcome = Outcome::uninformative;
      judgement.reason = fmt::format(
          "for {} of {} elements, rounding alone could give an error of the size of the answer",
          uninformative, inexact);
    }
  }
}

}  // namespace

Judgement judge_sampled(const std::vector<SampledOutput>& outputs, bool graded) {
  Judgement judgement{.graded = graded};
  for (const SampledOutput& output : outputs) {
    judgement.scores.push_back(score_sampled(output, graded));
  }
  const auto fail = [&](const OutputScore& score, const std::string& reason) {
    judgement.outcome = Outcome::fail;
    judgement.symptom = score.output;
    judgement.reason = reason;
    return judgement;
  };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const OutputScore& score = judgement.scores[i]; score.over_budget > 0) {
      const std::string place = place_of_misses(outputs[i]);
      return fail(score, budget_reason(score) + (place.empty() ? "" : ", all in " + place));
    }
  }
  for (const OutputScore& score : judgement.scores) {
    if (score.grade_is_high()) {
      return fail(score, grade_reason(score));
    }
  }
  require_sampled_information(judgement);
  return judgement;
}

}  // namespace attncheck
