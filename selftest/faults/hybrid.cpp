#include "selftest/faults/kernels.h"
#include "selftest/faults/layers.h"
#include "selftest/faults/rope.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

using enum Fault;

Matrix rotated(Matrix x, int64_t first_position, const Params& params, const Quirks& quirks) {
  const RopeOptions options{quirks.has(rope_base_ignored) ? 10000 : params.real("rope_base"),
                            x.cols};
  for (int64_t i = 0; i < x.rows; ++i) {
    rotate(x.row(i), first_position + i, options, quirks);
  }
  return x;
}

Matrix stacked(const Matrix& top, const Matrix& bottom) {
  Matrix both(top.rows + bottom.rows, bottom.cols);
  both.paste(top, 0);
  both.paste(bottom, top.rows);
  return both;
}

Matrix softmax_path(const Matrix& q, const HybridContext& context, const Params& params,
                    const Quirks& quirks) {
  const float softcap = params.real("softcap");
  const bool drops_mask = quirks.has(mask_needs_softcap) && softcap == 0;
  const bool drops_causal =
      quirks.has(softcap_drops_causal) && softcap > 0 && context.mask.data == nullptr;
  SoftmaxHead head{.q = as_operand(q, quirks),
                   .k_transposed = shared(as_operand(context.keys, quirks).transposed()),
                   .v = shared(as_operand(context.values, quirks)),
                   .mask = drops_mask ? Plane() : context.mask,
                   .key_count = context.keys.rows,
                   .first_position = quirks.has(always_top_left) ? 0 : context.keys.rows - q.rows,
                   .causal = params.flag("causal") && !drops_causal,
                   .scale = static_cast<float>(1 / std::sqrt(q.cols)),
                   .softcap = softcap};
  return as_intermediate(attend(std::move(head), quirks).out, quirks);
}

Matrix linear_path(const Matrix& q, const HybridContext& context, const Params& params,
                   const Quirks& quirks) {
  const auto feature = [&](float x) { return quirks.operand(elu1(x, quirks)); };
  const Matrix a = mapped(q, feature);
  const Matrix b = mapped(context.keys, feature).transposed();
  const Matrix v = as_operand(context.values, quirks);
  const bool sees_all = params.word("linear_scope") == "all" || quirks.has(linear_path_sees_all);
  const bool causal = params.flag("causal") && !sees_all;
  const Plane mask = sees_all || quirks.has(linear_path_ignores_mask) ? Plane() : context.mask;

  Matrix out(q.rows, v.cols);
  std::vector<float> weights;
  std::vector<Term> terms;
  for (int64_t i = 0; i < q.rows; ++i) {
    weights.assign(causal ? v.rows - q.rows + i + 1 : v.rows, 0);
    add_product(weights, a.row(i), b, 0, quirks);
    terms.clear();
    float total = 0;
    for (int64_t j = 0; j < std::ssize(weights); ++j) {
      if (mask.at_or(i, j, 1) != 0) {
        total += quirks.summand(weights[j]);
        terms.push_back({quirks.operand(weights[j]), v.row(j).data()});
      }
    }
    add_terms(out.row(i), terms, quirks);
    for (float& element : out.row(i)) {
      element /= total + 1e-6F;
    }
  }
  return as_intermediate(std::move(out), quirks);
}

Matrix router_logits(const Matrix& x, const Module& module) {
  const Matrix logits = module.project(x, "alpha_router.0");
  const Matrix bias = module.weight("alpha_router.0.bias");
  return module.quirks.has(router_bias_dropped) ? logits : plus(logits, bias, module.quirks);
}

Matrix blended(Matrix softmax, const Matrix& linear, const Matrix& logits, const Quirks& quirks) {
  for (int64_t i = 0; i < softmax.rows; ++i) {
    const float logit = quirks.has(alpha_swapped) ? -logits.at(i, 0) : logits.at(i, 0);
    const float alpha = quirks.intermediate(1 / (1 + std::exp(-logit)));
    for (int64_t c = 0; c < softmax.cols; ++c) {
      softmax.at(i, c) = alpha * softmax.at(i, c) + (1 - alpha) * linear.at(i, c);
    }
  }
  return as_intermediate(std::move(softmax), quirks);
}

// Appends the new tokens to `context`, and returns what the two paths get to see of it.
HybridContext extend(HybridContext& context, const Matrix& k, const Matrix& v,
                     const Quirks& quirks) {
  const int64_t past = context.keys.rows;
  context.keys = stacked(context.keys, k);
  context.values = stacked(context.values, v);
  if (!quirks.has(past_ignored)) {
    return context;
  }
  Plane mask = context.mask;
  if (mask.data != nullptr) {
    mask.data += past * mask.col_stride;
  }
  return {k, v, mask};
}

}  // namespace

Matrix hybrid(const Matrix& x, const Module& module, const Params& params,
              std::vector<HybridContext>& contexts) {
  const Quirks& quirks = module.quirks;
  const Matrix q = module.project(x, "q_proj");
  const Matrix k = module.project(x, "k_proj");
  const Matrix v = module.project(x, "v_proj");
  const Matrix logits = router_logits(x, module);
  const int64_t width = x.cols / logits.cols;
  Matrix joined(x.rows, x.cols);
  for (int64_t head = 0; head < logits.cols; ++head) {
    HybridContext& context = contexts[head];
    const int64_t first = head * width;
    const int64_t past = context.keys.rows;
    const int64_t position = quirks.has(positions_restart_after_past) ? 0 : past;
    const Matrix queries = rotated(q.column_block(first, width), position, params, quirks);
    const Matrix keys = rotated(k.column_block(first, width), position, params, quirks);
    const HybridContext seen = extend(context, keys, v.column_block(first, width), quirks);
    if (quirks.has(present_keys_unrotated)) {
      context.keys.paste(k.column_block(first, width), past);
    }
    joined.paste(
        blended(softmax_path(queries, seen, params, quirks),
                linear_path(queries, seen, params, quirks), logits.column_block(head, 1), quirks),
        0, first);
  }
  return module.project(joined, "o_proj");
}

void run_with_context(decltype(&hybrid) layer, const Problem& problem, const TensorMap& outputs,
                      const Quirks& quirks) {
  const int64_t length = problem.dim("L");
  const Planes mask(problem.find("mask"));
  Matrix x(problem.input("x"));
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    const auto of_head = [b](const Tensor& tensor, int64_t h) {
      return tensor.select(0, b).select(0, h);
    };
    std::vector<HybridContext> contexts(problem.dim("H"));
    for (int64_t h = 0; h < std::ssize(contexts); ++h) {
      contexts[h].mask = mask.of(b, h);
      if (problem.dim("P") > 0) {
        contexts[h].keys = Matrix(of_head(problem.input("past_k"), h));
        contexts[h].values = Matrix(of_head(problem.input("past_v"), h));
      }
    }
    x.paste(layer(x.row_block(b * length, length), {problem, quirks}, problem.params, contexts),
            b * length);
    for (int64_t h = 0; h < std::ssize(contexts); ++h) {
      store(of_head(outputs.at("present_k"), h), std::move(contexts[h].keys), quirks);
      store(of_head(outputs.at("present_v"), h), std::move(contexts[h].values), quirks);
    }
  }
  store(outputs.at("out"), std::move(x), quirks);
}

void run_hybrid(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  run_with_context(hybrid, problem, outputs, quirks);
}

}  // namespace attncheck::faults
