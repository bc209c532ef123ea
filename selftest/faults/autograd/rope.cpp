#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"
#include "selftest/faults/rope_turns.h"

namespace attncheck::faults {

using enum Fault;

Var rope_graph(Graph& graph) {
  Turns turns(graph.problem, graph.quirks);
  turns.offset = graph.quirks.has(backward_ignores_offset) ? 0 : turns.offset;
  turns.gain = graph.quirks.has(backward_ignores_attention_factor) ? 1 : turns.gain;
  const auto turn = [&](std::span<float> token, int64_t row) { turns.rotate_row(token, row); };
  const Var out = turned_rows(graph.input("x"), turn, turns.options);
  const bool stops = graph.quirks.has(unrotated_channels_get_no_gradient);
  return where(
      out, [&](int64_t, int64_t c) { return !stops || c < turns.options.rotary_dim; }, 0);
}

}  // namespace attncheck::faults
