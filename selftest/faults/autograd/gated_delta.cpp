#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"
#include "selftest/faults/delta_heads.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// As flash-linear-attention does it, the way back starts from the rows as they were stored.
Var normalized_rows(Var x) {
  Graph& graph = x.graph();
  const Quirks& quirks = graph.quirks;
  const auto factor = [&](int64_t i, int64_t) { return norm_factor(x.value().row(i), quirks); };
  const Var scaled = x * graph.constant(tabulated(x.rows(), 1, factor));
  const Var unit = graph.constant(as_operand(scaled.value(), quirks));
  Var along = unit * row_sums(scaled * unit);
  if (quirks.has(backward_without_epsilon)) {
    along = along * reciprocal(row_sums(unit * unit) + FLT_MIN);
  }
  return rerouted(unit, scaled + cut_by(root_held_constant, along) * -1);
}

// q or k, normalized if the case says so, and with a head for each value head.
Var delta_directions(Graph& graph, const char* name) {
  const Problem& problem = graph.problem;
  const Var given = graph.input(name);
  const Var x = problem.params.flag("qk_norm") ? normalized_rows(given) : given;
  if (!problem.dims.contains("Hv")) {
    return x;
  }
  const int64_t length = problem.dim("L");
  const int64_t group = problem.dim("Hv") / problem.input(name).dim(1);
  std::vector<Var> heads;
  for (int64_t head = 0; head < problem.dim("B") * problem.dim("Hv"); ++head) {
    const Var rows = rows_of(x, head / group * length, length);
    heads.push_back(head % group > 0 ? cut_by(value_heads_not_summed, rows) : rows);
  }
  return heads.empty() ? x : stacked_rows(graph, heads);
}

// One state after one more token. `token` counts through all heads.
Var delta_graph_step(Var state, Var keys, int64_t token) {
  Graph& graph = state.graph();
  if (const Tensor* given = graph.problem.find("log_decay")) {
    const Var all = graph.input("log_decay", given->rank() == 4 ? state.rows() : 1);
    const Var logs = transposed(rows_of(all, token, 1));
    const Var decay = exponential(logs);
    state = state * (graph.quirks.has(decay_slope_dropped) ? rerouted(decay, logs) : decay);
  }
  const Var key = rows_of(keys, token, 1);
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
  const int64_t heads = problem.input("v").dim(1);
  const int64_t group = problem.output_spec("out").shape[1] / heads;
  const Var keys = delta_directions(graph, "k");
  const Var unscaled = delta_directions(graph, "q");
  const Var scaled = unscaled * static_cast<float>(problem.params.real("scale"));
  const Var q = graph.quirks.has(grad_q_unscaled) ? rerouted(scaled, unscaled) : scaled;
  std::vector<Var> rows;
  for (int64_t head = 0; head < problem.dim("B") * heads; ++head) {
    std::vector<Var> states;
    Var state = initial_graph_state(graph, head);
    for (int64_t t = 0; t < length; ++t) {
      state = t > 0 && t % 32 == 0 ? cut_by(state_gradient_stops_at_chunk, state) : state;
      state = states.emplace_back(delta_graph_step(state, keys, head * length + t));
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
