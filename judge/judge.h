// A result against the reference: the budget, the grade, and whether passing would mean anything.
#pragma once

#include <optional>

#include "core/slicing.h"
#include "reference/expectation.h"
#include "reports/report.h"

namespace attncheck {

using reference::Expectation;

// The grade assumes that roundings do not correlate.
enum class Grading {
  off,            // patterned inputs: only the budget counts
  random_inputs,  // a high grade fails
  given_inputs,   // a high grade fails, or is suspect if repeats or underflow can explain it
};

struct JudgeOptions {
  Grading grading = Grading::given_inputs;
  bool find_tightest = true;
  std::optional<Range> rows;  // of the whole case
};

// `got` holds the required outputs and any others, with the shapes of the expectation's problem.
Judgement judge(Expectation& expectation, const TensorMap& got, const Contract& contract,
                const JudgeOptions& options = {});

// The one whose budgets its scores are shares of.
Contract scored_contract(const Judgement& judgement, const Contract& claimed);

// Whether `a` rounds no role more coarsely than `b`.
bool is_no_looser(const Precision& a, const Precision& b);

// Whether it fails on an output that is no gradient.
bool fails_forward(const Judgement& judgement);

// Refuses a result that lacks a required output, or has a tensor of an unknown name, shape or kind.
void require_result_fits(const Problem& problem, const TensorMap& result);

}  // namespace attncheck
