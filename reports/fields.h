// The keys of a saved report, listed once for writing and for reading. A saved report has to open
// in every later release, so a new key's field must be a std::optional, which may be absent.
#pragma once

#include "reports/report.h"

namespace attncheck {

// A string that holds a JSON object, and is saved as that object.
struct JsonText {
  std::string& text;
};

void fields(auto& key, ImplementationInfo& info) {
  key("name", info.name);
  key("contract", info.contract);
  key("device", info.device);
  key("unavailable", info.unavailable);
}

void fields(auto& key, PictureAxis& axis) {
  key("name", axis.name);
  key("first", axis.first);
  key("step", axis.step);
  key("count", axis.count);
}

void fields(auto& key, Picture& picture) {
  key("title", picture.title);
  key("kind", picture.kind);
  key("rows", picture.rows);
  key("columns", picture.columns);
  key("values", picture.values);
}

void fields(auto& key, LocalGrade& local) {
  key("group", local.group);
  key("grade", local.grade);
  key("limit", local.limit);
}

void fields(auto& key, OutputScore& score) {
  key("output", score.output);
  key("worst_share", score.worst_share);
  key("worst_index", score.worst_index);
  key("got", score.got);
  key("expected", score.expected);
  key("budget", score.budget);
  key("max_error", score.max_error);
  key("max_ulps", score.max_ulps);
  key("grade", score.grade);
  key("grade_limit", score.grade_limit);
  key("bias", score.bias);
  key("bias_limit", score.bias_limit);
  key("elements", score.elements);
  key("over_budget", score.over_budget);
  key("uninformative", score.uninformative);
  key("exact", score.exact);
  key("local", score.local);
}

void fields(auto& key, ComparedResult& result) {
  key("name", result.name);
  key("contract", result.contract);
  key("outcome", result.judgement.outcome);
  key("reason", result.judgement.reason);
  key("tightest_contract", result.judgement.tightest_contract);
  key("scored_under", result.judgement.scored_under);
  key("seconds", result.seconds);
  key("diagnosis", result.diagnosis);
  key("outputs", result.judgement.scores);
  key("not_judged", result.judgement.not_judged);
  key("shares", result.shares);
  key("pictures", result.pictures);
}

void fields(auto& key, Distance& distance) {
  key("first", distance.first);
  key("second", distance.second);
  key("output", distance.output);
  key("max_difference", distance.max_difference);
  key("share", distance.share);
}

void fields(auto& key, QuantizingCost& cost) {
  key("max_error", cost.max_error);
  key("relative_rms", cost.relative_rms);
}

void fields(auto& key, Comparison& comparison) {
  JsonText params{comparison.params};
  key("variant", comparison.variant);
  key("dtype", comparison.dtype);
  key("dims", comparison.dims);
  key("params", params);
  key("part", comparison.part);
  key("oracle", comparison.oracle);
  key("budget_kind", comparison.budget_kind);
  key("verdict_seconds", comparison.verdict_seconds);
  key("results", comparison.results);
  key("distances", comparison.distances);
  key("quantizing", comparison.quantizing);
}

void fields(auto& key, std::map<Outcome, int64_t>& counts) {
  for (const Outcome outcome : kOutcomes) {
    key(name_of(outcome), counts[outcome]);
  }
}

void fields(auto& key, Cell& cell) {
  key("variant", cell.variant);
  key("implementation", cell.implementation);
  key("dtype", cell.dtype);
  key("property", cell.property);
  key("counts", cell.counts);
  key("worst_share", cell.worst_share);
  key("worst_grade", cell.worst_grade);
  key("tightest_contract", cell.tightest_contract);
  key("skip_reason", cell.skip_reason);
  key("first_skip", cell.first_skip);
  key("shares", cell.shares);
}

void fields(auto& key, Failure& failure) {
  key("fails_gate", failure.fails_gate);
  key("variant", failure.variant);
  key("implementation", failure.implementation);
  key("property", failure.property);
  key("symptom", failure.symptom);
  key("probe", failure.probe);
  key("dtype", failure.dtype);
  key("all_dtypes", failure.all_dtypes);
  key("count", failure.count);
  key("first_case", failure.first_case);
  key("message", failure.message);
  key("diagnosis", failure.diagnosis);
  key("smallest", failure.smallest);
  key("original", failure.original);
  key("file", failure.file);
  key("replay", failure.replay);
  key("pictures", failure.pictures);
  key("warning", failure.warning);
  key("advised_contract", failure.advised_contract);
}

void fields(auto& key, OutputUse& use) {
  key("variant", use.variant);
  key("implementation", use.implementation);
  key("output", use.output);
  key("returned", use.returned);
  key("left_out", use.left_out);
  key("first_left_out", use.first_left_out);
  key("example", use.example);
}

void fields(auto& key, CaseCounts& cases) {
  key("judged", cases.judged);
  key("skipped", cases.skipped);
  key("declined", cases.declined);
  key("unclear", cases.unclear);
}

void fields(auto& key, Topic& topic) {
  key("kind", topic.kind);
  key("name", topic.name);
  key("named", topic.named);
  key("obstacle", topic.obstacle);
  key("cases", topic.cases);
}

void fields(auto& key, Coverage& coverage) {
  key("variant", coverage.variant);
  key("implementation", coverage.implementation);
  key("gradients", coverage.gradients);
  key("cases", coverage.cases);
  key("largest", coverage.largest);
  key("largest_when_long", coverage.largest_when_long);
  key("models", coverage.models);
  key("topics", coverage.topics);
}

void fields(auto& key, SkipReason& skip) {
  key("implementation", skip.implementation);
  key("reason", skip.reason);
  key("count", skip.count);
  key("first_case", skip.first_case);
}

void fields(auto& key, GateSummary& gate) {
  key("seed", gate.seed);
  key("shard", gate.shard);
  key("shards", gate.shards);
  key("planned_cases", gate.planned_cases);
  key("cases", gate.cases);
  key("interrupted", gate.interrupted);
  key("oracles", gate.oracles);
  key("budget_kinds", gate.budget_kinds);
  key("failures", gate.failures);
  key("cells", gate.cells);
  key("exercised", gate.exercised);
  key("outputs", gate.outputs);
  key("limits", gate.limits);
  key("notes", gate.notes);
  key("skips", gate.skips);
  key("coverage", gate.coverage);
}

void fields(auto& key, FaultResult& fault) {
  key("name", fault.name);
  key("kind", fault.kind);
  key("variant", fault.variant);
  key("description", fault.description);
  key("contract", fault.contract);
  key("hidden_by_advice", fault.hidden_by_advice);
  key("dtypes", fault.dtypes);
  key("missed_dtypes", fault.missed_dtypes);
  key("caught_by", fault.caught_by);
  key("rules", fault.rules);
  key("own_case_rules", fault.own_case_rules);
  key("needs", fault.needs);
}

void fields(auto& key, ControlResult& control) {
  key("name", control.name);
  key("contract", control.contract);
  key("cases", control.cases);
  key("uninformative", control.uninformative);
  key("false_alarms", control.false_alarms);
  key("worst_share", control.worst_share);
  key("worst_grade", control.worst_grade);
  key("rules", control.rules);
  key("own_case_rules", control.own_case_rules);
}

void fields(auto& key, SelftestSummary& selftest) {
  key("seed", selftest.seed);
  key("cases", selftest.cases);
  key("oracles", selftest.oracles);
  key("rules", selftest.rules);
  key("faults", selftest.faults);
  key("controls", selftest.controls);
  key("false_alarms", selftest.false_alarms);
}

void fields(auto& key, VectorResult& result) {
  key("id", result.id);
  key("exposes", result.exposes);
  key("implementation", result.implementation);
  key("outcome", result.outcome);
  key("message", result.message);
}

void fields(auto& key, GoldenSummary& golden) {
  key("folder", golden.folder);
  key("contract", golden.contract);
  key("vectors", golden.vectors);
  key("damaged", golden.damaged);
  key("not_passed", golden.not_passed);
  key("not_judged", golden.not_judged);
}

void fields(auto& key, BenchResult& result) {
  key("workload", result.workload);
  key("dtype", result.dtype);
  key("dims", result.dims);
  key("implementation", result.implementation);
  key("outcome", result.outcome);
  key("seconds", result.seconds);
  key("median_seconds", result.median_seconds);
  key("spread", result.spread);
  key("gflops", result.gflops);
  key("share_of_peak", result.share_of_peak);
}

void fields(auto& key, BenchSummary& bench) {
  key("threads", bench.threads);
  key("instruction_set", bench.instruction_set);
  key("peak_gflops", bench.peak_gflops);
  key("peak_resident_bytes", bench.peak_resident_bytes);
  key("results", bench.results);
}

void fields(auto& key, WatchedHead& head) {
  key("worst_share", head.worst_share);
  key("outcome", head.outcome);
}

void fields(auto& key, WatchedLayer& layer) {
  key("module", layer.module);
  key("implementation", layer.implementation);
  key("dtype", layer.dtype);
  key("contract", layer.contract);
  key("counts", layer.counts);
  key("most_queries", layer.most_queries);
  key("most_keys", layer.most_keys);
  key("worst_grade", layer.worst_grade);
  key("heads", layer.heads);
  key("doubt", layer.doubt);
}

void fields(auto& key, WrongCall& wrong) {
  key("call", wrong.call);
  key("module", wrong.module);
  key("implementation", wrong.implementation);
  key("dtype", wrong.dtype);
  key("description", wrong.description);
  key("heads", wrong.heads);
  key("message", wrong.message);
  key("diagnosis", wrong.diagnosis);
  key("file", wrong.file);
  key("replay", wrong.replay);
  key("pictures", wrong.pictures);
}

void fields(auto& key, WatchSummary& watch) {
  key("model", watch.model);
  key("oracles", watch.oracles);
  key("failures", watch.failures);
  key("layers", watch.layers);
}

void fields(auto& key, Change& change) {
  key("worse", change.worse);
  key("subject", change.subject);
  key("before", change.before);
  key("after", change.after);
}

void fields(auto& key, Baseline& baseline) {
  key("file", baseline.file);
  key("differing_options", baseline.differing_options);
  key("changes", baseline.changes);
}

// What follows the run's circumstances. A section is absent where a command has none.
void sections(auto& key, Report& report) {
  key("gate", report.gate);
  key("selftest", report.selftest);
  key("golden", report.golden);
  key("bench", report.bench);
  key("watch", report.watch);
  key("baseline", report.baseline);
}

void circumstances(auto& key, Report& report) {
  key("verdict", report.verdict);
  key("reason", report.reason);
  key("version", report.version);
  key("command", report.command);
  key("arguments", report.arguments);
  key("selection", report.selection);
  key("seed", report.seed);
  key("seconds", report.seconds);
  key("cpu", report.cpu);
  key("implementations", report.implementations);
}

}  // namespace attncheck
