#include "selftest/faults/delta_heads.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "selftest/faults/matrix.h"

namespace attncheck::faults {
namespace {

using enum Fault;

Tensor normalized_input(const Tensor& input, float gain, const Quirks& quirks) {
  Matrix rows = load_operand(input, quirks);
  for (int64_t i = 0; i < rows.rows; ++i) {
    const float factor = gain * norm_factor(rows.row(i), quirks);
    for (float& value : rows.row(i)) {
      value = quirks.operand(quirks.intermediate(value * factor));
    }
  }
  Tensor result = Tensor::zeros(DType::f32, input.shape());
  result.assign(rows.values);
  return result;
}

void normalize_inputs(Problem& problem, const Quirks& quirks) {
  problem.inputs["k"] = normalized_input(problem.input("k"), 1, quirks);
  if (!quirks.has(queries_not_normalized)) {
    const auto width = static_cast<float>(problem.dim("D"));
    const float gain = quirks.has(norm_by_mean_square) ? std::sqrt(width) : 1;
    problem.inputs["q"] = normalized_input(problem.input("q"), gain, quirks);
  }
  if (quirks.has(norm_takes_scale_away)) {
    problem.params = problem.params.with_real("scale", 1);
  }
}

// Gives an input Hv heads, each a copy of the one that `source` names.
void pick_heads(Problem& problem, const char* name, const std::function<int64_t(int64_t)>& source) {
  if (const Tensor* given = problem.find(name)) {
    std::vector<Tensor> heads;
    heads.reserve(problem.dim("Hv"));
    for (int64_t head = 0; head < problem.dim("Hv"); ++head) {
      heads.push_back(given->slice(1, source(head), source(head) + 1));
    }
    problem.inputs[name] = concatenate(heads, 1);
  }
}

void spread_over_value_heads(Problem& problem, const Quirks& quirks) {
  const int64_t value_heads = problem.dim("Hv");
  const auto key_head = [&](int64_t head) { return head / (value_heads / problem.dim("H")); };
  for (const auto& [fault, name] :
       {std::pair(decay_of_key_head, "log_decay"), std::pair(beta_of_key_head, "beta"),
        std::pair(state_of_key_head, "state_s")}) {
    if (quirks.has(fault)) {
      pick_heads(problem, name, key_head);
    }
  }
  for (const char* name : {"q", "k"}) {
    const int64_t count = problem.input(name).dim(1);
    const int64_t group = quirks.has(value_group_taken_as_two) ? 2 : value_heads / count;
    pick_heads(problem, name, [&](int64_t head) {
      return (quirks.has(value_heads_tiled) ? head : head / group) % count;
    });
  }
  problem.dims["H"] = problem.dims["Hq"] = value_heads;
}

}  // namespace

float norm_factor(std::span<const float> row, const Quirks& quirks) {
  constexpr float kEpsilon = 1e-6F;
  constexpr size_t kTile = 64;
  float squares = 0;
  for (const float value :
       quirks.has(norm_of_first_channels) ? row.first(std::min(kTile, row.size())) : row) {
    squares += quirks.intermediate(value * value);
  }
  if (quirks.has(norm_squares_in_f16)) {
    squares = static_cast<float>(round_to(DType::f16, squares));
  }
  if (quirks.has(epsilon_outside_root)) {
    return 1 / (std::sqrt(squares) + kEpsilon);
  }
  const float epsilon = quirks.has(norm_without_epsilon) ? 0 : kEpsilon;
  const float sum = quirks.intermediate(quirks.intermediate(squares) + epsilon);
  return quirks.intermediate(1 / std::sqrt(sum));
}

Problem with_plain_heads(Problem problem, const Quirks& quirks) {
  if (problem.params.flag("qk_norm") && !quirks.has(qk_norm_ignored)) {
    normalize_inputs(problem, quirks);
  }
  if (problem.dims.contains("Hv")) {
    spread_over_value_heads(problem, quirks);
  }
  if (quirks.has(wide_beta_read_as_storage_type) && problem.find("beta") != nullptr) {
    const auto bytes = std::make_shared<Tensor>(problem.input("beta").contiguous());
    problem.inputs["beta"] = Tensor(quirks.storage, bytes->shape(),
                                    row_major_strides(bytes->shape()), bytes->data(), bytes);
  }
  return problem;
}

}  // namespace attncheck::faults
