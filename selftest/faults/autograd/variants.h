// Each variant's `out` on a graph, as rows in the order of the tensor.
#pragma once

#include "selftest/faults/autograd/graph.h"

namespace attncheck::faults {

Var gated_delta_graph(Graph& graph);
Var rope_graph(Graph& graph);
Var axial_contract_graph(Graph& graph);
Var rmsnorm_graph(Graph& graph);
Var swiglu_graph(Graph& graph);
Var fractal_graph(Graph& graph);
Var hybrid_graph(Graph& graph);
Var transformer_layer_graph(Graph& graph);
Var axial_graph(Graph& graph);

}  // namespace attncheck::faults
