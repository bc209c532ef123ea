#include "tools/bench/table.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "core/parallel.h"
#include "optimized/simd/tiles/tiles.h"
#include "reports/json.h"
#include "reports/table.h"
#include "reports/terminal.h"

namespace attncheck {
namespace {

constexpr double kGiga = 1e9;

bool all_passed(const Comparison& comparison) {
  return std::ranges::all_of(comparison.results, [](const ComparedResult& result) {
    return result.judgement.outcome == Outcome::pass;
  });
}

}  // namespace

std::string BenchTable::to_text(Report report) const {
  std::vector<Names> lines = {
      {"workload", "dtype", "implementation", "outcome", "median", "spread", "GFLOP/s", "of peak"}};
  for (const BenchRow& row : rows) {
    Names line = {row.workload, row.dtype, row.implementation, row.outcome};
    if (!row.timing.seconds.empty()) {
      const double rate = row.operations / row.timing.median();
      line.push_back(fmt::format("{:.4g} ms", row.timing.median() * 1e3));
      line.push_back(fmt::format("{:.0f}%", row.timing.spread() * 100));
      line.push_back(rate > 0 ? fmt::format("{:.1f}", rate / kGiga) : "-");
      line.push_back(rate > 0 && row.on_cpu ? fmt::format("{:.0f}%", rate / peak * 100) : "-");
    }
    line.resize(lines[0].size(), "-");
    lines.push_back(line);
  }
  std::erase_if(report.comparisons, all_passed);
  return fmt::format("threads: {}; instruction set: {}; peak in f32: {:.0f} GFLOP/s\n\n{}\n{}",
                     thread_count(), simd::target_name(), peak / kGiga, format_table(lines),
                     to_terminal_text(report));
}

std::string BenchTable::to_json(const Report& report) const {
  using Json = nlohmann::ordered_json;
  Json results = Json::array();
  for (const BenchRow& row : rows) {
    Json result = {{"workload", row.workload}, {"dtype", row.dtype},
                   {"dims", row.dims},         {"implementation", row.implementation},
                   {"outcome", row.outcome},   {"seconds", row.timing.seconds}};
    if (!row.timing.seconds.empty()) {
      const double rate = row.operations / row.timing.median();
      result["median_seconds"] = row.timing.median();
      result["spread"] = row.timing.spread();
      result["gflops"] = rate / kGiga;
      result["share_of_peak"] = row.on_cpu ? Json(rate / peak) : Json();
    }
    results.push_back(result);
  }
  Json whole = Json::parse(to_json_text(report));
  whole["bench"] = {{"threads", thread_count()},
                    {"instruction_set", simd::target_name()},
                    {"peak_gflops", peak / kGiga},
                    {"peak_resident_bytes", peak_resident_bytes()},
                    {"results", results}};
  return whole.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace attncheck
