#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// The state of one key head after one more token. `token` counts through all heads.
Var delta_graph_step(Var state, int64_t token) {
  Graph& graph = state.graph();
  if (const Tensor* given = graph.problem.find("log_decay")) {
    const Var all = graph.input("log_decay", given->rank() == 4 ? state.rows() : 1);
    const Var logs = transposed(rows_of(all, token, 1));
    const Var decay = exponential(logs);
    state = state * (graph.quirks.has(decay_slope_dropped) ? rerouted(decay, logs) : decay);
  }
  const Var key = rows_of(graph.input("k"), token, 1);
  Var update = rows_of(graph.input("v"), token, 1);
  if (graph.problem.find("beta") != nullptr) {
    const Var beta = rows_of(graph.input("beta", 1), token, 1);
    const Var recalled = matmul(cut_by(correction_missing_from_grad_k, key), state) * -1;
    update = update * beta + recalled * cut_by(correction_missing_from_grad_beta, beta);
  }
  return state + matmul(transposed(key), update);
}

Var initial_graph_state(Graph& graph, int64_t head) {
  const int64_t channels = graph.problem.dim("D");
  if (graph.problem.find("state_s") == nullptr) {
    return graph.constant(Matrix(channels, graph.problem.dim("Dv")));
  }
  return cut_by(initial_state_held_constant,
                rows_of(graph.input("state_s"), head * channels, channels));
}

}  // namespace

Var gated_delta_graph(Graph& graph) {
  const Problem& problem = graph.problem;
  const int64_t length = problem.dim("L");
  const int64_t group = problem.dim("Hq") / problem.dim("H");
  const Var unscaled = graph.input("q");
  const Var scaled = unscaled * static_cast<float>(problem.params.real("scale"));
  const Var q = graph.quirks.has(grad_q_unscaled) ? rerouted(scaled, unscaled) : scaled;
  std::vector<Var> rows;
  for (int64_t head = 0; head < problem.dim("B") * problem.dim("H"); ++head) {
    std::vector<Var> states;
    Var state = initial_graph_state(graph, head);
    for (int64_t t = 0; t < length; ++t) {
      state = t > 0 && t % 32 == 0 ? cut_by(state_gradient_stops_at_chunk, state) : state;
      state = states.emplace_back(delta_graph_step(state, head * length + t));
    }
    for (int64_t reader = 0; reader < group; ++reader) {
      for (int64_t t = 0; t < length; ++t) {
        const Var query = rows_of(q, (head * group + reader) * length + t, 1);
        rows.push_back(matmul(query, reader > 0 ? cut_by(group_not_summed, states[t]) : states[t]));
      }
    }
  }
  return stacked_rows(graph, rows);
}

}  // namespace attncheck::faults
