// Each variant's `out` on a graph, as rows in the order of the tensor.
#pragma once

#include "selftest/faults/autograd/graph.h"

namespace attncheck::faults {

#define ATTNCHECK_VARIANT(name) Var name##_graph(Graph& graph);
#include "selftest/faults/autograd/variants.inc"

}  // namespace attncheck::faults
