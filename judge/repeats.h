// Equal inputs round alike, so their errors add up in step, which the grade does not expect.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "judge/score.h"

namespace attncheck {

// Whether a kernel may round the keys and values that it is given, as in TF32.
bool rounds_stored_inputs(const Precision& precision);

// For each row of `q`, whether an earlier row of its head is the same. Empty if there is no `q`.
std::vector<bool> repeated_queries(const Problem& problem);

struct Repeats {
  std::string input;  // the one that repeats most
  // For each row of the output, how many equal terms a term of its sums stands among.
  std::vector<double> copies;
};

// Nothing if no input repeats in a way that matters to this output.
std::optional<Repeats> find_repeats(const Problem& problem, const TensorSpec& output,
                                    const Precision& precision);

// n equal roundings err by √n times as much as n independent ones. This takes that factor out of
// the grades and the bias.
void discount(const Repeats& repeats, ScoredOutput& scored);

}  // namespace attncheck
