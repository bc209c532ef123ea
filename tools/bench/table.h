// What `attncheck bench` measured.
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

  BenchSummary summary() const;
};

}  // namespace attncheck
