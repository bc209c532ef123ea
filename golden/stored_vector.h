// One vector of a suite on disk, and the rule by which it judges a result.
#pragma once

#include "core/problem.h"
#include "golden/manifest.h"
#include "reports/report.h"

namespace attncheck::golden {

struct StoredVector {
  Entry entry;
  std::filesystem::path file;
  Problem problem;
  TensorMap expected;
  TensorMap budgets;
};

// Refuses, naming the file, one that is not what the manifest says.
StoredVector load_vector(const std::filesystem::path& folder, const Entry& entry);

struct Mark {
  Outcome outcome = Outcome::pass;
  std::string message = {};
  double worst_share = 0;
  int64_t elements = 0;
  Names absent = {};  // outputs that have answers but were not given
};

// |got − expected| ≤ budget for every element of every output that is there. A vector with
// gradients is skipped if the rest is right and none of them is there.
Mark mark_outputs(const StoredVector& vector, const TensorMap& outputs);

}  // namespace attncheck::golden
