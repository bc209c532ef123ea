// Several saved reports as one.
#pragma once

#include <string>
#include <vector>

#include "reports/report.h"

namespace attncheck {

struct SavedReport {
  std::string file;
  Report report;
};

struct Merged {
  Report report;  // its verdict is left for the caller to decide
  Names flaws;    // shards that are missing or repeated
};

// Shards of one `check`, or any number of `compare` reports. Refuses those of different runs.
Merged merge_reports(std::vector<SavedReport> saved);

// The options, such as "--seed", in which two runs differ.
Names differing_options(const Report& a, const Report& b);

}  // namespace attncheck
