// A failing case: saving it, and running it again.
#pragma once

#include <filesystem>

#include "properties/gate/examine.h"
#include "properties/gate/schedule.h"

namespace attncheck {

// Everything that decides whether a case fails, apart from the implementation.
struct Counterexample {
  Problem problem;
  std::string violated;  // the property
  std::string probe;
  bool graded = false;
  uint64_t seed = 0;
  std::string contract;
  Limits limits;
  Names layout = {};
  std::string device = "cpu";
  std::shared_ptr<const reference::Copies> copies = {};  // which only spare the oracle work
};

// Checks the violated property alone. The first candidate is the suspect; any others are what
// `equivalence` compares it with.
std::vector<Examination> rerun(const Counterexample& example,
                               const std::vector<const Candidate*>& candidates);

// As a case, with the reference's answers unless they take long. Returns the file, whose name
// follows from its content.
std::filesystem::path save_counterexample(const std::filesystem::path& folder,
                                          const Counterexample& example);

// A plain case counts as a counterexample to `agreement`.
Counterexample load_counterexample(const std::filesystem::path& file);

// "B=1 Lq=2 causal=true mask"
std::string describe_case(const Problem& problem);

}  // namespace attncheck
