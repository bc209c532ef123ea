#include "reports/json.h"

#include <nlohmann/json.hpp>

#include <ostream>

#include "core/atomic_file.h"

namespace attncheck {
namespace {

using Json = nlohmann::ordered_json;

// JSON has no NaN or infinity, and null would hide which it was.
Json number(double value) {
  if (std::isnan(value)) {
    return "nan";
  }
  if (std::isinf(value)) {
    return value > 0 ? "inf" : "-inf";
  }
  return value;
}

Json number(const std::optional<double>& value) {
  return value ? number(*value) : Json();
}

Json text(const std::optional<std::string>& value) {
  return value ? Json(*value) : Json();
}

template <class Item>
Json list(const std::vector<Item>& items, Json (*convert)(const Item&)) {
  Json result = Json::array();
  for (const Item& item : items) {
    result.push_back(convert(item));
  }
  return result;
}

Json implementation(const ImplementationInfo& info) {
  return {{"name", info.name},
          {"contract", info.contract},
          {"device", info.device},
          {"unavailable", text(info.unavailable)}};
}

Json score(const OutputScore& score) {
  return {{"output", score.output},
          {"worst_share", number(score.worst_share)},
          {"worst_index", score.worst_index},
          {"got", number(score.got)},
          {"expected", number(score.expected)},
          {"budget", number(score.budget)},
          {"max_error", number(score.max_error)},
          {"max_ulps", number(score.max_ulps)},
          {"grade", number(score.grade)},
          {"grade_limit", number(score.grade_limit)},
          {"bias", number(score.bias)},
          {"bias_limit", number(score.bias_limit)},
          {"elements", score.elements},
          {"over_budget", score.over_budget},
          {"uninformative", score.uninformative},
          {"exact", score.exact}};
}

Json compared(const ComparedResult& result) {
  const Judgement& judgement = result.judgement;
  return {{"name", result.name},
          {"contract", result.contract},
          {"outcome", name_of(judgement.outcome)},
          {"reason", judgement.reason},
          {"tightest_contract", text(judgement.tightest_contract)},
          {"seconds", number(result.seconds)},
          {"diagnosis", result.diagnosis},
          {"outputs", list(judgement.scores, score)},
          {"not_judged", judgement.not_judged}};
}

Json distance(const Distance& distance) {
  return {{"first", distance.first},
          {"second", distance.second},
          {"output", distance.output},
          {"max_difference", number(distance.max_difference)},
          {"share", number(distance.share)}};
}

Json comparison(const Comparison& comparison) {
  return {{"variant", comparison.variant},
          {"dtype", comparison.dtype},
          {"dims", comparison.dims},
          {"params", Json::parse(comparison.params)},
          {"part", comparison.part},
          {"oracle", comparison.oracle},
          {"budget_kind", comparison.budget_kind},
          {"verdict_seconds", comparison.verdict_seconds},
          {"results", list(comparison.results, compared)},
          {"distances", list(comparison.distances, distance)}};
}

Json cell(const Cell& cell) {
  Json counts = Json::object();
  for (const Outcome outcome : kOutcomes) {
    counts[name_of(outcome)] = cell.count(outcome);
  }
  return {{"variant", cell.variant},
          {"implementation", cell.implementation},
          {"dtype", cell.dtype},
          {"property", cell.property},
          {"counts", counts},
          {"worst_share", number(cell.worst_share)},
          {"worst_grade", number(cell.worst_grade)},
          {"tightest_contract", text(cell.tightest_contract)},
          {"skip_reason", cell.skip_reason}};
}

Json failure(const Failure& failure) {
  return {{"fails_gate", failure.fails_gate},
          {"variant", failure.variant},
          {"implementation", failure.implementation},
          {"property", failure.property},
          {"probe", failure.probe},
          {"dtype", failure.dtype},
          {"all_dtypes", failure.all_dtypes},
          {"count", failure.count},
          {"first_case", failure.first_case},
          {"message", failure.message},
          {"diagnosis", failure.diagnosis},
          {"smallest", failure.smallest},
          {"original", failure.original},
          {"file", failure.file},
          {"replay", failure.replay}};
}

Json gate(const GateSummary& gate) {
  return {{"seed", gate.seed},
          {"shard", gate.shard},
          {"shards", gate.shards},
          {"planned_cases", gate.planned_cases},
          {"cases", gate.cases},
          {"interrupted", gate.interrupted},
          {"oracles", gate.oracles},
          {"budget_kinds", gate.budget_kinds},
          {"failures", list(gate.failures, failure)},
          {"cells", list(gate.cells, cell)},
          {"exercised", gate.exercised}};
}

Json fault(const FaultResult& fault) {
  return {{"name", fault.name},           {"kind", fault.kind},
          {"variant", fault.variant},     {"description", fault.description},
          {"dtypes", fault.dtypes},       {"missed_dtypes", fault.missed_dtypes},
          {"caught_by", fault.caught_by}, {"rules", fault.rules}};
}

Json control(const ControlResult& control) {
  return {{"name", control.name},
          {"contract", control.contract},
          {"cases", control.cases},
          {"uninformative", control.uninformative},
          {"false_alarms", control.false_alarms},
          {"worst_share", number(control.worst_share)},
          {"worst_grade", number(control.worst_grade)},
          {"rules", control.rules}};
}

Json selftest(const SelftestSummary& selftest) {
  return {{"seed", selftest.seed},
          {"cases", selftest.cases},
          {"rules", selftest.rules},
          {"faults", list(selftest.faults, fault)},
          {"controls", list(selftest.controls, control)},
          {"false_alarms", list(selftest.false_alarms, failure)}};
}

}  // namespace

std::string to_json_text(const Report& report) {
  Json json = {{"format", kReportFormat},
               {"verdict", name_of(report.verdict)},
               {"reason", report.reason},
               {"version", version()},
               {"command", report.command},
               {"arguments", report.arguments},
               {"seconds", report.seconds},
               {"implementations", list(report.implementations, implementation)}};
  if (!report.comparisons.empty()) {
    json["comparisons"] = list(report.comparisons, comparison);
  }
  if (report.gate) {
    json["gate"] = gate(*report.gate);
  }
  if (report.selftest) {
    json["selftest"] = selftest(*report.selftest);
  }
  // File names and kernels' messages need not be UTF-8.
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

void write_report(const std::filesystem::path& path, const Report& report) {
  write_whole(path, [&](std::ostream& stream) { stream << to_json_text(report); });
}

}  // namespace attncheck
