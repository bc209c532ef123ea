#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {

Var hybrid_graph(Graph& graph) {
  return item_by_item(graph, hybrid_layer);
}

}  // namespace attncheck::faults
