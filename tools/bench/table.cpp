#include "tools/bench/table.h"

#include "core/parallel.h"
#include "optimized/simd/tiles/tiles.h"

namespace attncheck {

BenchSummary BenchTable::summary() const {
  constexpr double kGiga = 1e9;
  BenchSummary summary{thread_count(), simd::target_name(), peak / kGiga, peak_resident_bytes()};
  for (const BenchRow& row : rows) {
    BenchResult result{row.workload,       row.dtype,   row.dims,
                       row.implementation, row.outcome, row.timing.seconds};
    if (!row.timing.seconds.empty()) {
      const double rate = row.operations / row.timing.median();
      result.median_seconds = row.timing.median();
      result.spread = row.timing.spread();
      result.gflops = rate / kGiga;
      result.share_of_peak = row.on_cpu ? std::optional(rate / peak) : std::nullopt;
    }
    summary.results.push_back(result);
  }
  return summary;
}

}  // namespace attncheck
