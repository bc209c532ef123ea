#include "tools/bench/operations.h"

#include <algorithm>
#include <numeric>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"

namespace attncheck {
namespace {

// The functions below count multiply-adds.

double visible_pairs(const SoftmaxOptions& options, double queries, double keys) {
  const double left = options.window_left.value_or(queries + keys);
  const double right = options.causal ? 0 : options.window_right.value_or(queries + keys);
  double pairs = 0;
  for (int64_t query = 0; query < static_cast<int64_t>(queries); ++query) {
    const double position = query + (options.bottom_right ? keys - queries : 0);
    pairs += std::max(std::min(position + right + 1, keys) - std::max(position - left, 0.0), 0.0);
  }
  return pairs;
}

double softmax(const Problem& problem) {
  const SoftmaxOptions options = SoftmaxOptions::from(problem.params);
  double pairs = 0;
  if (const Tensor* offsets = problem.find("cu_seqlens")) {
    const std::vector<double> q = offsets->values();
    const std::vector<double> k =
        problem.find("cu_seqlens_k") ? problem.input("cu_seqlens_k").values() : q;
    for (size_t i = 1; i < q.size(); ++i) {
      pairs += visible_pairs(options, q[i] - q[i - 1], k[i] - k[i - 1]);
    }
  } else {
    for (const double keys :
         values_or<double>(problem.find("kv_len"), problem.dim("B"), problem.dim("Lk"))) {
      pairs += visible_pairs(options, problem.dim("Lq"), keys);
    }
  }
  const int64_t depth = problem.dim("D");
  const int64_t width = problem.dim("Dv");
  // The way back computes the scores again, and has two products for each one on the way there.
  const int64_t per_pair = problem.has_gradients() ? 4 * depth + 3 * width : depth + width;
  return pairs * problem.dim("Hq") * per_pair;
}

double linear(const Problem& problem) {
  return 2.0 * problem.input("q").size() * problem.dim("Dv");
}

// The recurrence's count: a write and, with beta, a read for each key, and a read for each query.
double gated_delta(const Problem& problem) {
  const double per_key = problem.find("beta") != nullptr ? 2 : 1;
  return (problem.input("q").size() + per_key * problem.input("k").size()) * problem.dim("Dv");
}

double fractal_sequence(const Scope& weights, const Params& params, double length) {
  const double channels = weights["b_out"].size();
  const double width = channels / params.integer("heads");
  return length * channels * (4 * channels + 2 * width * weights["level_logits"].size());
}

double hybrid_sequence(const Scope& weights, const Params& params, double length, double past) {
  const double channels = weights["o_proj.weight"].dim(0);
  const double heads = weights["alpha_router.0.bias"].size();
  const double pairs = visible_pairs({.causal = params.flag("causal")}, length, past + length);
  return channels *
         (length * (4 * channels + heads) + 2 * pairs + (2 * length + past) * channels / heads);
}

double fractal(const Problem& problem) {
  return problem.dim("B") * fractal_sequence(Scope(problem), problem.params, problem.dim("L"));
}

double hybrid_in(const Problem& problem, const Scope& weights) {
  return problem.dim("B") *
         hybrid_sequence(weights, problem.params, problem.dim("L"), problem.dim("P"));
}

double hybrid(const Problem& problem) {
  return hybrid_in(problem, Scope(problem));
}

double swiglu(const Problem& problem) {
  return 3.0 * problem.input("x").size() * problem.dim("F");
}

double transformer_layer(const Problem& problem) {
  return hybrid_in(problem, Scope(problem).nested("attention")) + swiglu(problem);
}

double present_share(const Problem& problem) {
  const std::vector<double> present = values_or<double>(problem.find("valid"), 1, 1);
  return std::accumulate(present.begin(), present.end(), 0.0) / std::ssize(present);
}

double axial_contract(const Problem& problem) {
  return present_share(problem) * problem.input("x").size() * problem.input("kernel").dim(-1);
}

// Takes the present cells to be spread evenly over the lines.
double axial(const Problem& problem) {
  const AxialOptions options = AxialOptions::from(problem.params);
  const LatticeShape shape = LatticeShape::of(problem);
  const double share = present_share(problem);
  double per_element = shape.channels;
  for (const int64_t axis : options.axes) {
    const double keys = share * shape.axes[axis];
    per_element += options.per_line ? 2 * (shape.channels + keys) : keys;
  }
  double total = options.layers * per_element * share * problem.input("x").size();
  const double sequences = share * shape.batch * shape.cells;
  for (int64_t layer = 0; layer < options.layers; ++layer) {
    const Scope mixer = Scope(problem).nested("mixers", layer);
    if (options.mixer == AxialOptions::Mixer::fractal) {
      total += sequences * fractal_sequence(mixer, options.mixer_params, shape.steps);
    } else if (options.mixer == AxialOptions::Mixer::hybrid) {
      total += sequences * hybrid_sequence(mixer, options.mixer_params, shape.steps, 0);
    }
  }
  return total;
}

}  // namespace

double operation_count(const Problem& problem) {
  static const std::map<std::string, double (*)(const Problem&)> kCounters = {
      {"softmax", softmax},
      {"linear", linear},
      {"gated_delta", gated_delta},
      {"axial_contract", axial_contract},
      {"swiglu", swiglu},
      {"fractal", fractal},
      {"hybrid", hybrid},
      {"transformer_layer", transformer_layer},
      {"axial", axial}};
  const auto counter = kCounters.find(problem.variant->name);
  return counter == kCounters.end() ? 0 : 2 * counter->second(problem);
}

}  // namespace attncheck
