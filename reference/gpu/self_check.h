// The device's answers against the CPU oracle's, on samples. A disagreement throws.
#pragma once

#include <string>

#include "core/contract.h"
#include "reference/gpu/solver.h"

namespace attncheck::reference::gpu {

// Two panels of queries: the last, which sees most keys, and one that the shape decides. Gradients
// of keys and values sum over all queries, so they are tied to those of the queries by identities.
void check_samples(const Solver& solver, const Answers& answers, const Contract& contract);

// The same around one element of an output, before a kernel is blamed for it.
void check_around(const Solver& solver, const Answers& answers, const Contract& contract,
                  const std::string& output, const Shape& index);

}  // namespace attncheck::reference::gpu
