// The commands that work on one given case.
#include <algorithm>

#include "core/atomic_file.h"
#include "core/error.h"
#include "core/presentations/presentation.h"
#include "core/tensor_files.h"
#include "core/weighting.h"
#include "tools/cli/cases.h"
#include "tools/cli/commands.h"
#include "tools/cli/implementations.h"
#include "tools/cli/inputs.h"
#include "tools/cli/layout_advice.h"
#include "tools/cli/oracle_choice.h"
#include "tools/cli/session.h"

namespace attncheck::cli {
namespace {

Part parse_part(const Options& options) {
  Part part;
  if (!options.rows.empty()) {
    part.rows = Part::parse_range(options.rows);
  }
  if (!options.heads.empty()) {
    part.heads = Part::parse_range(options.heads);
  }
  return part;
}

}  // namespace

void compare_problems(const Options& options, const std::vector<Problem>& problems,
                      const ResultsFor& results, Report& report,
                      const std::optional<Venue>& venue) {
  const Part part = parse_part(options);
  const bool only_saved = options.implementations.empty() && results;
  const auto candidates =
      only_saved ? std::vector<Candidate>() : select_candidates(options, report);
  const Venue chosen = venue_for(options, candidates, venue);
  for (const Problem& problem : problems) {
    const auto saved = results ? results(problem) : std::vector<SavedResult>();
    report.comparisons.push_back(compare(problem, candidates, saved, part, chosen));
    if (options.implementations.empty()) {
      // Nobody asked for these by name.
      std::erase_if(report.comparisons.back().results, [](const ComparedResult& result) {
        return result.judgement.outcome == Outcome::skipped;
      });
    }
  }
  fit_advice_to_layout(report, options.layout);
  decide_comparisons(report);
}

Execution run_problem(const Options& options, std::vector<Problem> problems) {
  if (problems.size() > 1 || options.implementations.size() != 1) {
    refuse("run writes one result, so it takes one --impl and one storage type");
  }
  const ImplementationPtr implementation = open_implementation(options.implementations[0], options);
  Problem& problem = problems[0];
  reference::require_judgeable(problem);
  if (implementation->name() == "reference") {
    require_pattern(problem);
    for (TensorSpec& spec : problem.output_specs) {
      spec.dtype = DType::f64;
    }
  }
  Execution execution;
  if (std::ranges::count(listed_implementations(), implementation->name(), &Implementation::name) >
      0) {
    // The gate has watched ours, so they need no guarded copies of the inputs.
    execution.outputs = problem.allocate_outputs();
    execution.result =
        implementation->run(as_presented_to(implementation->traits(), problem), execution.outputs);
    for (const std::string& name : execution.result.omitted) {
      execution.outputs.erase(name);
    }
  } else {
    execution = execute(*implementation, problem);
  }
  if (execution.result.status == RunResult::Status::unsupported) {
    refuse("{} does not support this case: {}", implementation->name(), execution.result.message);
  }
  execution.outputs = convert_layout(options, problem, execution.outputs);
  return execution;
}

int compare_command(const Options& options) {
  Session session(options);
  const ResultsFor results = [&](const Problem& problem) { return load_results(options, problem); };
  compare_problems(options, load_problems(options), options.outputs.empty() ? nullptr : results,
                   session.report());
  return session.finish();
}

int run_command(const Options& options) {
  refuse_overwriting_inputs(options, options.result_file);
  require_writable(options.result_file);
  const Execution execution = run_problem(options, load_problems(options));
  if (!execution.done() || execution.bad_write) {
    fmt::print(stderr, "attncheck: {} failed: {}\n", options.implementations[0],
               execution.bad_write.value_or(execution.result.message));
    return exit_status(Verdict::fail);
  }
  write_result_file(options.result_file, execution.outputs);
  return exit_status(Verdict::pass);
}

}  // namespace attncheck::cli
