// From the designs to a suite, in memory.
#pragma once

#include <functional>

#include "core/contract.h"
#include "golden/manifest.h"
#include "golden/selection.h"

namespace attncheck::golden {

struct GenerateOptions {
  Selection selection;  // without dtypes: f32, f16 and bf16
  Contract contract = Contract::fused();
  Names promises;  // optional promises that the vectors may rely on
  uint64_t seed = 0;
  std::function<void(int64_t done, int64_t planned)> progress;
};

struct Suite {
  std::vector<Entry> entries;
  std::vector<std::string> files;  // the bytes of each
  Names left_out;                  // "ID: why", for each design that does not fit the options
};

// Refuses options that leave no vector, or none of a variant that they name.
Suite generate_suite(const GenerateOptions& options);

}  // namespace attncheck::golden
