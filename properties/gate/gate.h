// The gate: generate cases, examine every candidate on them, and explain what failed.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>

#include "properties/gate/examine.h"
#include "properties/models/model.h"

namespace attncheck {

struct GateOptions {
  Names variants;             // empty for all that a candidate has
  Names properties;           // empty for all
  std::vector<DType> dtypes;  // empty for all four
  DimRules dims;
  Params params;
  Names without;      // optional tensors, parameters and edges that no case has
  Names always;       // optional tensors and parameters that every case has
  TypesByName types;  // of single tensors
  std::optional<Model> model;
  Names layout;  // recorded with counterexamples
  uint64_t seed = 0;
  std::optional<int64_t> cases;  // per variant and type; by default each variant's own number
  int64_t shard = 1;
  int64_t shards = 1;
  bool cross_check = true;
  bool large = false;      // adds offsets past 32 bits and grids past 65,535
  bool untrusted = false;  // an output that is left out of only some results fails
  // A candidate that has failed in a variant and type gets no further cases there.
  bool stop_at_first_failure = false;
  // Which candidates' failures are shrunk and diagnosed. By default all.
  std::function<bool(const Candidate&)> explains;
  std::optional<std::filesystem::path> failure_folder;
  reference::Delegate oracle;  // is asked before the CPU's, except in shrinking and diagnosis
  std::function<void(int64_t done, int64_t planned)> progress;
  const std::atomic<bool>* interrupted = nullptr;
};

// Refuses options that name nothing known or that no case can satisfy.
GateSummary run_gate(const std::vector<Candidate>& candidates, const GateOptions& options);

// The options that narrow a run, as they are typed.
Names limits_in(const GateOptions& options);

// Fails on any failure. Gives no verdict if interrupted, if something that was named was not
// judged, or if skips leave most cases or a whole kind of them unjudged.
void decide(Report& report, const GateOptions& options, const Names& named_implementations);

}  // namespace attncheck
