#include <numbers>

#include "selftest/faults/kernels.h"
#include "selftest/faults/layers.h"

namespace attncheck::faults {
namespace {

using enum Fault;

std::vector<float> level_weights(const Module& module) {
  Matrix logits = module.weight("level_logits");
  if (module.quirks.has(level_weights_not_normalized)) {
    return mapped(logits, [&](float logit) { return std::exp(logit) / logits.cols; }).values;
  }
  softmax_in_place(logits.values);
  return as_intermediate(std::move(logits), module.quirks).values;
}

float level_offset(const Module& module, int64_t level) {
  const Tensor* given = module.find("level_offsets");
  if (given != nullptr && !module.quirks.has(level_offsets_ignored)) {
    return given->at({level});
  }
  return std::pow(std::numbers::phi,
                  (module.quirks.has(level_offsets_decay_slowly) ? -1 : -2) * level);
}

// x·W + b, for the `part`-th matrix and bias of a stack.
Matrix affine(const Matrix& x, const Module& module, const std::string& name, int64_t part) {
  const Quirks& quirks = module.quirks;
  const Matrix stack = load_operand(*module.find("w_" + name), quirks);
  return plus(product(as_operand(x, quirks), stack.row_block(part * x.cols, x.cols), quirks),
              module.weight("b_" + name).row_block(part, 1), quirks);
}

}  // namespace

Matrix fractal(const Matrix& x, const Module& module, int64_t heads, LinearStates& states,
               int64_t first_state) {
  const Quirks& quirks = module.quirks;
  const Matrix q = affine(x, module, "qkv", 0);
  const Matrix k = affine(x, module, "qkv", 1);
  const Matrix v = affine(x, module, "qkv", 2);
  const std::vector<float> weights = level_weights(module);
  const int64_t levels = std::ssize(weights);
  const int64_t width = x.cols / heads;
  Matrix joined(x.rows, x.cols);
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t first = head * width;
    Matrix blend(x.rows, width);
    for (int64_t level = 0; level < levels; ++level) {
      const int64_t slot =
          first_state +
          (quirks.has(states_ordered_by_head) ? head * levels + level : level * heads + head);
      LinearState state = states.get(slot);
      Matrix out = attend_linear(q.column_block(first, width), k.column_block(first, width),
                                 v.column_block(first, width), state,
                                 {.offset = level_offset(module, level)}, quirks);
      states.set(slot, state);
      out = mapped(std::move(out), [&](float value) { return weights[level] * value; });
      blend = plus(std::move(blend), out, quirks);
    }
    joined.paste(blend, 0, first);
  }
  return affine(joined, module, "out", 0);
}

void run_fractal(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const int64_t length = problem.dim("L");
  const int64_t states_per_item = problem.dim("N") * problem.dim("H");
  LinearStates states(problem.find("state_s"), problem.find("state_z"),
                      problem.dim("B") * states_per_item, problem.dim("D"), problem.dim("D"));
  Matrix x(problem.input("x"));
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    x.paste(fractal(x.row_block(b * length, length), {problem, quirks}, problem.dim("H"), states,
                    b * states_per_item),
            b * length);
  }
  store(outputs.at("out"), std::move(x), quirks);
  states.write(outputs, quirks);
}

}  // namespace attncheck::faults
