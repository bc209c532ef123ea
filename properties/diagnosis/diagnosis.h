// Saying where a result is wrong, and what is wrong with it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "properties/diagnosis/advice.h"
#include "properties/generators/recipe.h"

namespace attncheck {

struct Diagnosis {
  std::optional<std::string> where;
  Names causes;
  std::optional<std::string> advised_contract;
  bool moves_all_weights = false;  // so that naming one of them would mislead

  // `wrong_weight`, if there is one, goes between the place and the causes.
  Names lines(const std::optional<std::string>& wrong_weight) const;
};

// What all the witnesses have in common. No run of the oracle starts after the deadline.
Diagnosis diagnose(const std::vector<Witness>& witnesses, const Contract& contract,
                   Deadline deadline, const OtherFailures& others = {});

// The same for an exact variant, where one witness is enough and no contract helps.
Names diagnose_exact(const Witness& witness);

// The contract that diagnose() would advise. It is much quicker where there is none.
std::optional<std::string> contract_to_advise(const std::vector<Witness>& witnesses,
                                              const Contract& contract, Deadline deadline,
                                              const OtherFailures& others);

// Runs the kernel on one-hot values, so that its output is its attention weights, and names a
// query and a key whose weight is wrong.
std::optional<std::string> read_out_weights(const Problem& problem,
                                            const Implementation& implementation,
                                            const Contract& contract, const Limits& limits = {});

// The batch item, head, query and key that it names.
std::optional<Shape> locate_wrong_weight(const Problem& problem,
                                         const Implementation& implementation,
                                         const Contract& contract, const Limits& limits);

// Whether one-hot values read its weights out.
bool can_mark_keys(const Problem& problem);

// The problem in which channel c of v marks key first + c.
Problem with_marked_keys(const Problem& problem, int64_t first);

// The same as read_out_weights for a saved result: one key that, added to the worst row or dropped
// from it, explains it.
std::optional<std::string> infer_wrong_key(const Witness& witness, const Contract& contract);

// Where the presentation of a saved result's case keeps the keys of its worst row.
std::optional<std::string> locate_worst_row(const Witness& witness, const Contract& contract);

}  // namespace attncheck
