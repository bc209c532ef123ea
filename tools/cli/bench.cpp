// Judges each implementation on a case, and times those that pass.
#include "core/error.h"
#include "core/presentations/presentation.h"
#include "optimized/builtins.h"
#include "tools/bench/operations.h"
#include "tools/bench/table.h"
#include "tools/bench/workloads.h"
#include "tools/cli/commands.h"
#include "tools/cli/implementations.h"
#include "tools/cli/inputs.h"
#include "tools/cli/session.h"

namespace attncheck::cli {
namespace {

std::vector<Workload> select_workloads(const Options& options) {
  Names names;
  Names variants;
  std::vector<Workload> selected;
  for (const Workload& workload : all_workloads()) {
    names.push_back(workload.name);
    if (!contains(variants, workload.variant)) {
      variants.push_back(workload.variant);
    }
    if (contains(options.workloads, workload.name) ||
        contains(options.variants, workload.variant)) {
      selected.push_back(workload);
    }
  }
  for (const std::string& name : options.workloads) {
    if (!contains(names, name)) {
      refuse_unknown("workload", name, names);
    }
  }
  for (const std::string& name : options.variants) {
    if (!contains(variants, find_variant(name).name)) {
      refuse("{} has no workload, so give it a case file. These have one: {}", name,
             join(variants));
    }
  }
  return selected.empty() ? all_workloads() : selected;
}

int save_workloads(const Options& options) {
  const std::vector<Workload> workloads = select_workloads(options);
  std::filesystem::create_directories(options.save_folder);
  for (const Workload& workload : workloads) {
    const auto path = std::filesystem::path(options.save_folder) / (workload.name + ".safetensors");
    save_case(path, workload.make());
    fmt::print("{}\n", path.string());
  }
  return 0;
}

// The other CPU implementations are not written for speed, and some take minutes at these sizes.
Options with_default_implementations(Options options) {
  if (options.implementations.empty()) {
    for (const ImplementationPtr& implementation : builtin_implementations()) {
      const Traits& traits = implementation->traits();
      if (traits.name == "simd" || (traits.device != "cpu" && !traits.unavailable)) {
        options.implementations.push_back(traits.name);
      }
    }
  }
  return options;
}

class Bench {
 public:
  explicit Bench(const Options& options)
      : options_(options),
        session_(options),
        report_(session_.report()),
        candidates_(select_candidates(with_default_implementations(options), report_)) {}

  void add(const std::string& workload, const Problem& problem) {
    if (options_.unverified) {
      for (const Candidate& candidate : candidates_) {
        Judgement assumed;
        add_row(workload, problem, *candidate.implementation, assumed);
        failed_unjudged_ |= assumed.outcome == Outcome::fail;
        if (assumed.outcome != Outcome::pass) {
          fmt::print(stderr, "attncheck: {} on {}: {}\n", candidate.name(), workload,
                     assumed.reason);
        } else {
          table_.rows.back().outcome = "unverified";
        }
      }
      return;
    }
    Comparison& comparison = report_.comparisons.emplace_back(compare(problem, candidates_, {}));
    for (size_t i = 0; i < candidates_.size(); ++i) {
      add_row(workload, problem, *candidates_[i].implementation, comparison.results[i].judgement);
    }
  }

  int finish() {
    if (!options_.unverified) {
      decide_comparisons(report_);
    } else if (failed_unjudged_) {
      report_.verdict = Verdict::fail;
    } else {
      report_.reason = "nothing was judged, because of --unverified";
    }
    table_.peak = measure_peak();
    report_.bench = table_.summary();
    return session_.finish();
  }

 private:
  // A kernel that does not finish its timed runs loses its pass.
  void add_row(const std::string& workload, const Problem& problem,
               const Implementation& implementation, Judgement& judgement) {
    Timing timing;
    if (judgement.outcome == Outcome::pass) {
      const RunResult ending = time_runs(implementation, problem, options_.repeats, timing);
      if (ending.status != RunResult::Status::done) {
        const bool skipped = ending.status == RunResult::Status::unsupported;
        judgement = {skipped ? Outcome::skipped : Outcome::fail, ending.message};
      }
    }
    table_.rows.push_back({workload, name_of(problem.storage), as_read(problem).describe_dims(),
                           implementation.name(), name_of(judgement.outcome),
                           implementation.traits().device == "cpu", operation_count(problem),
                           timing});
  }

  const Options& options_;
  Session session_;
  Report& report_;
  std::vector<Candidate> candidates_;
  BenchTable table_ = {};
  bool failed_unjudged_ = false;
};

}  // namespace

int bench_command(const Options& options) {
  const bool given_case = !options.case_file.empty();
  if (given_case && (!options.workloads.empty() || !options.save_folder.empty())) {
    refuse("--workload and --save are for the built-in workloads, so they take no case file");
  }
  if (!options.save_folder.empty()) {
    return save_workloads(options);
  }
  Bench bench(options);
  if (given_case) {
    for (const Problem& problem : load_problems(options)) {
      bench.add(std::filesystem::path(options.case_file).stem().string(), problem);
    }
    return bench.finish();
  }
  std::vector<TypeRequest> requests;
  for (const std::string& dtype : options.dtypes) {
    requests.push_back({parse_float_type(dtype)});
  }
  requests.resize(std::max<size_t>(requests.size(), 1));
  for (const Workload& workload : select_workloads(options)) {
    const Problem problem = validate(workload.make());
    for (const TypeRequest& request : requests) {
      bench.add(workload.name, with_types(problem, request));
    }
  }
  return bench.finish();
}

}  // namespace attncheck::cli
