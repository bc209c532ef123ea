#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {
namespace {

using enum Fault;

Var transformer_block(Var x, const LayerPlace& place) {
  const auto norm = [](Var rows, const char* weight) {
    return unit_rms_rows(rows, 1e-6F) * rows.graph().input(weight);
  };
  const Var attended =
      hybrid_layer(norm(x, "attn_norm.weight"), {"attention.", place.params, place.item});
  const Var h = cut_by(residual_passes_no_gradient, x) + attended;
  return h + feed_forward(norm(h, "ffn_norm.weight"), "ffn.");
}

}  // namespace

Var transformer_layer_graph(Graph& graph) {
  return item_by_item(graph, transformer_block);
}

}  // namespace attncheck::faults
