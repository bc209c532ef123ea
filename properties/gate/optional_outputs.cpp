#include "properties/gate/optional_outputs.h"

#include <algorithm>
#include <ranges>

#include "properties/gate/counterexample.h"
#include "reports/output_use.h"

namespace attncheck {

void count_optional_outputs(int64_t number, const Problem& problem, const Candidate& candidate,
                            const Examination& exam, GateSummary& summary) {
  // A kernel may return early from an empty case, and a backward pass need give only gradients. An
  // absent gradient is counted as a skip.
  const bool is_empty = std::ranges::any_of(
      problem.input_specs, [](const TensorSpec& spec) { return element_count(spec.shape) == 0; });
  if (exam.outputs.empty() || is_empty || problem.has_gradients()) {
    return;
  }
  for (const TensorSpec& spec : problem.output_specs | std::views::drop(1)) {
    OutputUse use{problem.variant->name, candidate.name(), spec.name};
    if (exam.outputs.contains(spec.name)) {
      use.returned = 1;
    } else {
      use.left_out = 1;
      use.first_left_out = number;
      use.example = describe_case(problem);
    }
    add_output_use(summary, use);
  }
}

void fail_erratic_outputs(const Plan& plan, GateSummary& summary) {
  for (const OutputUse& use : summary.outputs.value_or(std::vector<OutputUse>())) {
    if (!is_erratic(use)) {
      continue;
    }
    const std::string dtype = name_of(plan.batch_of(use.first_left_out).dtype);
    summary.failures.push_back(
        {.variant = use.variant,
         .implementation = use.implementation,
         .property = kOutputsWritten,
         .probe = kRandom.name,
         .dtype = dtype,
         .all_dtypes = {dtype},
         .count = 1,
         .first_case = use.first_left_out,
         .message = "it " + describe_erratic(use) + ". Under --untrusted any skip fails",
         .smallest = use.example,
         .symptom = "no " + use.output});
  }
}

}  // namespace attncheck
