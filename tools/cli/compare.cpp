// The commands that work on one given case.
#include <algorithm>

#include "core/atomic_file.h"
#include "core/error.h"
#include "core/tensor_files.h"
#include "properties/checks/execution.h"
#include "tools/cli/commands.h"
#include "tools/cli/implementations.h"
#include "tools/cli/inputs.h"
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

int compare_command(const Options& options) {
  Session session(options);
  Report& report = session.report();
  const Part part = parse_part(options);
  const bool only_saved = options.implementations.empty() && !options.outputs.empty();
  const auto candidates =
      only_saved ? std::vector<Candidate>() : select_candidates(options, report);
  for (const Problem& problem : load_problems(options)) {
    report.comparisons.push_back(
        compare(problem, candidates, load_results(options, problem), part));
    if (options.implementations.empty()) {
      // Nobody asked for these by name.
      std::erase_if(report.comparisons.back().results, [](const ComparedResult& result) {
        return result.judgement.outcome == Outcome::skipped;
      });
    }
  }
  decide_comparisons(report);
  return session.finish();
}

int run_command(const Options& options) {
  refuse_overwriting_inputs(options, options.result_file);
  require_writable(options.result_file);
  const ImplementationPtr implementation = open_implementation(options.implementations.at(0));
  std::vector<Problem> problems = load_problems(options);
  if (problems.size() > 1 || options.implementations.size() > 1) {
    refuse("run writes one result, so it takes one --impl and one storage type");
  }
  Problem& problem = problems[0];
  reference::require_judgeable(problem);
  if (implementation->name() == "reference") {
    for (TensorSpec& spec : problem.output_specs) {
      spec.dtype = DType::f64;
    }
  }
  const Execution execution = execute(*implementation, problem);
  if (execution.result.status == RunResult::Status::unsupported) {
    refuse("{} does not support this case: {}", implementation->name(), execution.result.message);
  }
  if (!execution.done() || execution.bad_write) {
    fmt::print(stderr, "attncheck: {} failed: {}\n", implementation->name(),
               execution.bad_write.value_or(execution.result.message));
    return exit_status(Verdict::fail);
  }
  write_result_file(options.result_file, convert_layout(options, problem, execution.outputs));
  return exit_status(Verdict::pass);
}

}  // namespace attncheck::cli
