// The graphs of the layers that mix along one sequence.
#include <numbers>

#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {
namespace {

using enum Fault;

bool everywhere(int64_t /*row*/, int64_t /*col*/) {
  return true;
}

// x·W + b, for the `part`-th matrix and bias of a stack.
Var affine_graph(Var x, const std::string& prefix, const std::string& name, int64_t part) {
  Graph& graph = x.graph();
  const Var matrix = rows_of(graph.input(prefix + "w_" + name), part * x.cols(), x.cols());
  return matmul(x, matrix) + rows_of(graph.input(prefix + "b_" + name), part, 1);
}

// Causal linear attention with a guard, from the initial states in `slot`.
Var fractal_level(Var a, Var b, Var v, int64_t slot) {
  Graph& graph = a.graph();
  const Var weights = where(
      matmul(a, transposed(b)), [](int64_t i, int64_t j) { return j <= i; }, 0);
  const auto from_state = [&](Var sums, const char* name, int64_t cols) {
    if (graph.problem.find(name) == nullptr) {
      return sums;
    }
    const Var state = rows_of(graph.input(name, cols), slot * a.cols(), a.cols());
    return sums + matmul(a, cut_by(initial_state_held_constant, state));
  };
  const Var totals = cut_by(divisor_held_constant, from_state(row_sums(weights), "state_z", 1));
  const auto is_open = [&](int64_t i, int64_t) {
    return std::abs(totals.value().at(i, 0)) > 1e-10F;
  };
  const Var factors = where(reciprocal(where(totals, is_open, 1)), is_open, 0);
  return from_state(matmul(weights, v), "state_s", v.cols()) * factors;
}

Var softcapped(Var scores, float softcap) {
  if (softcap == 0) {
    return scores;
  }
  const auto cap = [=](float x) { return softcap * std::tanh(x / softcap); };
  const auto slope = [=](double, double y) { return 1 - (y / softcap) * (y / softcap); };
  const Var capped = through(scores, cap, slope);
  return scores.graph().quirks.has(cap_slope_dropped) ? rerouted(capped, scores) : capped;
}

// The softmax path's share is `alpha`.
Var blended_paths(Var q, Var k, Var v, Var alpha, const Params& params, const Plane& mask) {
  const bool causal = params.flag("causal");
  const int64_t past = k.rows() - q.rows();
  const ByPlace visible = [&](int64_t i, int64_t j) {
    return (!causal || j <= past + i) && mask.at_or(i, j, 1) != 0;
  };
  const Var scores = matmul(q, transposed(k)) * static_cast<float>(1 / std::sqrt(q.cols()));
  const Var by_softmax =
      matmul(softmax_rows(softcapped(scores, params.real("softcap")), visible), v);
  const Var weights = where(matmul(elu1_features(q), transposed(elu1_features(k))),
                            params.word("linear_scope") == "all" ? everywhere : visible, 0);
  const Var by_features = matmul(weights, v) * reciprocal(row_sums(weights) + 1e-6F);
  return by_softmax * alpha + by_features * (alpha * -1 + 1);
}

// `head` counts through the batch.
Var after_past(Var present, const char* name, int64_t head) {
  Graph& graph = present.graph();
  if (graph.problem.find(name) == nullptr) {
    return present;
  }
  const int64_t past = graph.problem.dim("P");
  const Var before = cut_by(past_held_constant, rows_of(graph.input(name), head * past, past));
  return stacked_rows(graph, {before, present});
}

}  // namespace

Var fractal_layer(Var x, const LayerPlace& place) {
  Graph& graph = x.graph();
  const Var q = affine_graph(x, place.prefix, "qkv", 0);
  const Var k = affine_graph(x, place.prefix, "qkv", 1);
  const Var v = affine_graph(x, place.prefix, "qkv", 2);
  const Var shares = softmax_rows(graph.input(place.prefix + "level_logits"), everywhere);
  const Tensor* offsets = graph.problem.find(place.prefix + "level_offsets");
  const int64_t heads = place.params.integer("heads");
  const int64_t width = x.cols() / heads;
  std::vector<Var> blends;
  for (int64_t head = 0; head < heads; ++head) {
    const auto own = [&](Var all) { return columns_of(all, head * width, width); };
    Var blend = graph.constant(Matrix(x.rows(), width));
    for (int64_t level = 0; level < shares.cols(); ++level) {
      const float offset = offsets ? offsets->at({level}) : std::pow(std::numbers::phi, -2 * level);
      const int64_t slot = (place.item * shares.cols() + level) * heads + head;
      const Var out = fractal_level(elu1_features(own(q) + offset), elu1_features(own(k) + offset),
                                    own(v), slot);
      blend = blend + out * columns_of(shares, level, 1);
    }
    blends.push_back(blend);
  }
  return affine_graph(joined_columns(graph, blends), place.prefix, "out", 0);
}

Var hybrid_layer(Var x, const LayerPlace& place) {
  Graph& graph = x.graph();
  const Var q = projected(x, place.prefix + "q_proj");
  const Var k = projected(x, place.prefix + "k_proj");
  const Var v = projected(x, place.prefix + "v_proj");
  const std::string router = place.prefix + "alpha_router.0";
  const Var alphas = logistic(projected(cut_by(router_missing_from_grad_x, x), router) +
                              graph.input(router + ".bias"));
  const int64_t heads = alphas.cols();
  const int64_t width = x.cols() / heads;
  const int64_t past = graph.problem.find("past_k") ? graph.problem.dim("P") : 0;
  const Planes mask(graph.problem.find("mask"));
  std::vector<Var> blends;
  for (int64_t head = 0; head < heads; ++head) {
    const auto turned = [&](Var all) {
      return rotated_rows(columns_of(all, head * width, width), [&](int64_t t) { return past + t; },
                          {place.params.real("rope_base"), width});
    };
    const Var keys = after_past(turned(k), "past_k", place.item * heads + head);
    const Var values =
        after_past(columns_of(v, head * width, width), "past_v", place.item * heads + head);
    blends.push_back(blended_paths(turned(q), keys, values, columns_of(alphas, head, 1),
                                   place.params, mask.of(place.item, head)));
  }
  return projected(joined_columns(graph, blends), place.prefix + "o_proj");
}

Var item_by_item(Graph& graph, decltype(&hybrid_layer) layer) {
  const int64_t length = graph.problem.dim("L");
  std::vector<Var> items;
  for (int64_t b = 0; b < graph.problem.dim("B") && length > 0; ++b) {
    items.push_back(
        layer(rows_of(graph.input("x"), b * length, length), {"", graph.problem.params, b}));
  }
  return stacked_rows(graph, items);
}

}  // namespace attncheck::faults
