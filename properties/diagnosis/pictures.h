// Small matrices that show a failure: where the error lies, and which keys each query attends to.
#pragma once

#include <optional>
#include <vector>

#include "judge/judge.h"
#include "properties/generators/recipe.h"

namespace attncheck {

struct Source {
  std::optional<Range> rows;  // that are judged, of the whole case
  // The weights that a kernel gives are read by running it again, so a saved result shows none.
  const Implementation* implementation = nullptr;
  Limits limits = {};
};

// `judged` may be a part of `whole`, and `outputs` are the same part.
std::vector<Picture> picture_result(const Problem& whole, Expectation& judged,
                                    const TensorMap& outputs, const Contract& contract,
                                    const Source& source);

// Runs the kernel first.
std::vector<Picture> picture_failure(const Problem& problem, const Implementation& implementation,
                                     const Contract& contract, const Limits& limits);

// Of the elements of `out`.
Histogram count_shares(Expectation& judged, const Tensor& out, const Contract& contract,
                       const std::optional<Range>& rows);

}  // namespace attncheck
