// Saved reports: rendering, merging and comparing.
#include "core/error.h"
#include "properties/comparison.h"
#include "properties/gate/gate.h"
#include "reports/baseline.h"
#include "reports/embedded.h"
#include "reports/json.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"

namespace attncheck::cli {
namespace {

// One shard may have judged nothing of a variant that another has, so the verdict is made anew.
Report as_one(const std::vector<SavedReport>& saved) {
  const Report& first = saved[0].report;
  const bool is_shard = first.gate && first.gate->shards > 1 && first.gate->shard != 0;
  if (saved.size() == 1 && !is_shard) {
    return first;
  }
  auto [report, flaws] = merge_reports(saved);
  if (!report.gate) {
    decide_comparisons(report);
    return report;
  }
  auto asked = report.selection;
  decide(report, {.variants = asked["variant"], .properties = asked["property"]}, asked["impl"]);
  if (!flaws.empty()) {
    report.verdict = report.verdict == Verdict::fail ? Verdict::fail : Verdict::inconclusive;
    report.reason = join(flaws, "; ");
  }
  return report;
}

}  // namespace

int report_command(const Options& options) {
  if (options.schema) {
    fmt::print("{}", kReportSchema);
    return 0;
  }
  if (options.saved_reports.empty()) {
    refuse("expected a saved report, as in: attncheck report attncheck-report.json");
  }
  Session session(options);
  std::vector<SavedReport> saved;
  for (const std::string& file : options.saved_reports) {
    saved.push_back({file, read_report(file)});
  }
  Report& report = session.report() = as_one(saved);
  if (!options.baseline.empty()) {
    report.baseline = compare_runs({options.baseline, read_report(options.baseline)}, report);
  }
  return session.publish();
}

}  // namespace attncheck::cli
