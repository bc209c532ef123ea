// The commands that run the gate.
#include <algorithm>

#include "core/error.h"
#include "core/layout.h"
#include "core/stored/requests.h"
#include "core/weighting.h"
#include "properties/checks/large.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/diagnosis/pictures.h"
#include "properties/gate/counterexample.h"
#include "properties/gate/model_fit.h"
#include "properties/variants/softmax_mods.h"
#include "reference/gpu/service.h"
#include "reports/tell.h"
#include "selftest/selftest.h"
#include "tools/adapters/user_kernel.h"
#include "tools/cli/commands.h"
#include "tools/cli/gate_options.h"
#include "tools/cli/implementations.h"
#include "tools/cli/layout_advice.h"
#include "tools/cli/loose_files.h"
#include "tools/cli/oracle_choice.h"
#include "tools/cli/session.h"

namespace attncheck::cli {

GateOptions gate_options(const Options& options, Session& session) {
  GateOptions gate{.variants = options.variants,
                   .properties = options.properties,
                   .dims = DimRules::parse(options.dims),
                   .params = fixed_params(options),
                   .layout = Layout::parse(options.layout).items(),
                   .seed = options.seed,
                   .cases = options.cases,
                   .large = options.large,
                   .untrusted = options.untrusted,
                   .failure_folder = options.failures};
  for (const std::string& name : options.properties) {
    gate.large = gate.large || find_property(name).large_cases > 0;
  }
  gate.without = listed_in(options.without);
  gate.always = listed_in(options.always);
  if (!options.model.empty()) {
    gate.model = find_model(options.model);
    if (const Names& unread = gate.model->layers[0].unread; !unread.empty()) {
      tell(fmt::format(
          "warning: --model does not know the config's {}. Fix what they set with --param",
          join(unread)));
    }
  }
  const TypeRequests types = TypeRequests::parse(options.dtypes);
  gate.dtypes = types.storages;
  gate.types = types.by_name;
  if (!options.shard.empty()) {
    const Names sides = split(options.shard, '/');
    gate.shard = parse_count(sides.front()).value_or(0);
    gate.shards = parse_count(sides.back()).value_or(0);
    if (sides.size() != 2 || gate.shard < 1 || gate.shard > gate.shards) {
      refuse("--shard: expected I/N with I from 1 to N, such as 1/4, found '{}'", options.shard);
    }
  }
  gate.progress = [&session](int64_t done, int64_t planned) {
    session.show_progress(done, planned);
  };
  gate.interrupted = Session::watch_interrupts();
  return gate;
}

namespace {

void tell_ceilings(const GateOptions& gate) {
  Names items;
  const DimRules rules = suites::within_mods(gate.dims, gate.params);
  for (const auto& [dim, size] : rules.ceilings()) {
    items.push_back(fmt::format("{}={}", dim, size));
  }
  if (!items.empty()) {
    tell("score_mod and mask_mod have values up to " + join(items, " ") + ", so no case is larger");
  }
}

// Equivalence takes two. One implementation alone is compared with the plain loops.
Options with_partner(Options options, bool wants_equivalence) {
  if (wants_equivalence && options.implementations.size() == 1) {
    options.implementations.emplace_back(options.implementations[0] == "loop" ? "eigen" : "loop");
  }
  return options;
}

Names assignments_of(const Params& params) {
  Names assignments;
  for (const std::string& name : params.names()) {
    assignments.push_back(name + "=" + params.text(name));
  }
  return assignments;
}

Failure replayed_failure(const Counterexample& example, const Candidate& candidate,
                         const Examination& exam, const CheckResult& violation) {
  Failure failure{.variant = example.problem.variant->name,
                  .implementation = candidate.name(),
                  .property = example.violated,
                  .probe = example.probe,
                  .dtype = name_of(example.problem.storage),
                  .all_dtypes = {name_of(example.problem.storage)},
                  .count = 1,
                  .message = violation.message,
                  .smallest = describe_case(example.problem)};
  if (!is_agreement(example.violated) || exam.outputs.empty()) {
    return failure;
  }
  if (example.problem.variant->is_exact) {
    failure.diagnosis = diagnose_exact({example.problem, exam.outputs});
  } else {
    const Problem& judged = exam.own_pattern ? exam.own_pattern->problem : example.problem;
    if (const auto line = read_out_weights(judged, *candidate.implementation, candidate.contract)) {
      failure.diagnosis.push_back(*line);
    }
    failure.pictures =
        picture_failure(judged, *candidate.implementation, candidate.contract, example.limits);
  }
  return failure;
}

}  // namespace

int check_command(const Options& options) {
  Session session(options);
  Report& report = session.report();
  GateOptions gate = gate_options(options, session);
  if (gate.large) {
    tell(describe_large_memory());
  }
  tell_ceilings(gate);
  Options selection = with_partner(options, contains(options.properties, kEquivalence));
  selection.cancelled = gate.interrupted;
  const std::vector<Candidate> candidates = select_candidates(selection, report);
  follow_declarations(candidates, gate);
  for (const std::string& warning : fit_model(candidates, gate)) {
    tell("warning: " + warning);
  }
  reference::gpu::Service gpu_oracle(venue_for(options, candidates));
  gate.oracle = gpu_oracle.delegate();
  report.gate = run_gate(candidates, gate);
  if (const auto setback = gpu_oracle.setback()) {
    report.gate->notes = {"the CPU oracle took the GPU's cases: " + *setback};
  }
  fit_advice_to_layout(report, gate.layout);
  decide(report, gate, options.implementations);
  if (options.gradients && options.properties.empty() && report.verdict == Verdict::pass) {
    // The flag asks for them by name, so a forward pass alone is no verdict.
    decide(report, {.properties = {kGradients}}, {});
  }
  return session.finish();
}

int selftest_command(const Options& options) {
  Session session(options);
  run_selftest(gate_options(options, session), options.implementations, session.report());
  return session.finish();
}

int replay_command(const Options& options) {
  Session session(options);
  Report& report = session.report();
  const Counterexample example = load_counterexample(options.case_file);
  Options selection = with_partner(options, example.violated == kEquivalence);
  selection.precision = options.precision.empty() ? example.contract : options.precision;
  selection.layout = example.layout;
  selection.params = assignments_of(example.limits.params);
  if (selection.device.empty() &&
      std::ranges::any_of(options.implementations, adapters::names_user_kernel)) {
    selection.device = example.device;
  }
  const std::vector<Candidate> candidates = select_candidates(selection, report);
  std::vector<const Candidate*> all;
  all.reserve(candidates.size());
  for (const Candidate& candidate : candidates) {
    all.push_back(&candidate);
  }

  GateSummary& summary =
      report.gate.emplace(GateSummary{.seed = example.seed, .planned_cases = 1, .cases = 1});
  report.seed = example.seed;
  if (!lacks_pattern(example.problem)) {
    summary.oracles[Expectation(example.problem, reference::kDigits50WorkInVerdict).oracle()] = 1;
  }
  const std::vector<Examination> exams = rerun(example, all);
  for (size_t i = 0; i < exams.size(); ++i) {
    Cell cell{example.problem.variant->name, candidates[i].name(), name_of(example.problem.storage),
              example.violated};
    for (const CheckResult& check : exams[i].checks) {
      // Replaying a broken promise is asking for it.
      ++cell.counts[check.violated() ? Outcome::fail : check.outcome];
      cell.skip_reason = check.outcome == Outcome::skipped ? check.message : "";
      if (check.violated()) {
        summary.failures.push_back(replayed_failure(example, candidates[i], exams[i], check));
      }
    }
    for (const OutputScore& score : exams[i].judgement.scores) {
      cell.worst_share = std::max(cell.worst_share, score.worst_share);
    }
    if (!exams[i].judgement.scores.empty()) {
      add_share(cell.shares, cell.worst_share);
    }
    summary.cells.push_back(cell);
  }
  decide(report, {.properties = {example.violated}}, options.implementations);
  return session.finish();
}

}  // namespace attncheck::cli
