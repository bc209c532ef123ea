// Saying what is wrong. An explanation is named only when the output passes under it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "properties/generators/recipe.h"
#include "properties/judge/judge.h"
#include "properties/judge/part.h"

namespace attncheck {

// A result that failed.
struct Witness {
  Problem problem;
  TensorMap outputs;
  Grading grading = Grading::given_inputs;
  Part part = {};  // what of it is judged
};

// A nearby convention, layout, type or contract under which every witness passes.
std::optional<std::string> find_explanation(const std::vector<Witness>& witnesses,
                                            const Contract& contract);

// The same for witnesses whose gradients alone are wrong.
std::optional<std::string> explain_gradients(const std::vector<Witness>& witnesses,
                                             const Contract& contract);

std::string rounds_too_much(std::string_view who, const Contract& claimed, const Contract& met);

// Runs the kernel on one-hot values, so that its output is its attention weights, and names a
// query and a key whose weight is wrong.
std::optional<std::string> read_out_weights(const Problem& problem,
                                            const Implementation& implementation,
                                            const Contract& contract, const Limits& limits = {});

// The batch item, head, query and key that it names.
std::optional<Shape> locate_wrong_weight(const Problem& problem,
                                         const Implementation& implementation,
                                         const Contract& contract, const Limits& limits);

// The problem in which channel c of v marks key first + c.
Problem with_marked_keys(const Problem& problem, int64_t first);

// The same as read_out_weights for a saved result: one key that, added to the worst row or dropped
// from it, explains it.
std::optional<std::string> infer_wrong_key(const Witness& witness, const Contract& contract);

}  // namespace attncheck
