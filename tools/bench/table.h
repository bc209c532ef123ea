// What `attncheck bench` measured, and its two views.
#pragma once

#include <string>
#include <vector>

#include "reports/report.h"
#include "tools/bench/timing.h"

namespace attncheck {

struct BenchRow {
  std::string workload;
  std::string dtype;
  std::string dims;
  std::string implementation;
  std::string outcome;
  bool on_cpu;
  double operations;
  Timing timing;  // empty unless it passed, or was not judged
};

struct BenchTable {
  double peak;  // operations per second
  std::vector<BenchRow> rows;

  // The table, and what `report` says about the cases that did not pass.
  std::string to_text(Report report) const;
  // The usual report, with the timings under "bench".
  std::string to_json(const Report& report) const;
};

}  // namespace attncheck
