#include "selftest/faults/misreading.h"

#include <algorithm>
#include <cmath>

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr int kItemAxis = 0;
constexpr int kHeadAxis = 1;
constexpr int kTokenAxis = 2;

Tensor own_copy(Problem& problem, const char* name) {
  return problem.inputs[name] = problem.input(name).clone();
}

Tensor from(const Tensor& tensor, int axis, int64_t first) {
  return tensor.slice(axis, std::min(first, tensor.dim(axis)), tensor.dim(axis));
}

void wrap_index(const Tensor& tensor, int axis, int64_t period) {
  for (int64_t i = period; i < tensor.dim(axis); ++i) {
    tensor.select(axis, i).copy_from(tensor.select(axis, i % period));
  }
}

void wrap_in_groups(const Tensor& queries, int64_t key_heads, int64_t period) {
  const int64_t group = queries.dim(kHeadAxis) / key_heads;
  for (int64_t head = 0; head < key_heads; ++head) {
    wrap_index(queries.slice(kHeadAxis, head * group, (head + 1) * group), kHeadAxis, period);
  }
}

template <class Function>
void change_each(const Tensor& tensor, Function function) {
  std::vector<float> values = tensor.values<float>();
  std::ranges::transform(values, values.begin(), function);
  tensor.assign(values);
}

float held_in_f16(float x) {
  return static_cast<float>(round_to(DType::f16, x));
}

float saturated_to_f16(float x) {
  return std::clamp(x, -65504.0F, 65504.0F);
}

const char* values_name(const Problem& problem) {
  return problem.inputs.contains("v") ? "v" : "x";
}

void misread_indices(Problem& problem, const Quirks& quirks) {
  const char* queries = problem.inputs.contains("q") ? "q" : "x";
  const char* values = values_name(problem);
  const int64_t limit = quirks.limit;
  switch (quirks.fault) {
    case item_index_wraps:
      return wrap_index(own_copy(problem, values), kItemAxis, limit);
    case head_index_wraps:
      return wrap_index(own_copy(problem, queries), kHeadAxis, limit);
    case index_in_group_wraps:
      return wrap_in_groups(own_copy(problem, queries), problem.input("k").dim(kHeadAxis), limit);
    case far_tokens_of_first_head:
      return wrap_index(from(own_copy(problem, values), kTokenAxis, limit), kHeadAxis, 1);
    case far_tokens_of_first_item:
      return wrap_index(from(own_copy(problem, values), kTokenAxis, limit), kItemAxis, 1);
    case far_tokens_lose_wide_channels:
      return from(from(own_copy(problem, values), kTokenAxis, limit), -1, 64).fill(0);
    case last_query_channels_dropped:
      return from(own_copy(problem, queries), -1, limit).fill(0);
    case last_value_channels_dropped:
      return from(own_copy(problem, values), -1, limit).fill(0);
    default:
      return;
  }
}

void misread_numbers(Problem& problem, const Quirks& quirks) {
  const char* values = values_name(problem);
  switch (quirks.fault) {
    case values_held_in_f16:
      return change_each(own_copy(problem, values), held_in_f16);
    case values_saturate:
      return change_each(own_copy(problem, values), saturated_to_f16);
    case keys_held_in_f16:
      return change_each(own_copy(problem, "k"), held_in_f16);
    case nan_loaded_as_zero:
      return change_each(own_copy(problem, values), [](float x) { return std::isnan(x) ? 0 : x; });
    case scale_sign_lost:
      problem.params = problem.params.with_real("scale", std::abs(problem.params.real("scale")));
      return;
    default:
      return;
  }
}

void misread_grad_out(Problem& problem, const Quirks& quirks) {
  switch (quirks.fault) {
    case grad_out_held_in_f16:
      return change_each(own_copy(problem, kGradOut), held_in_f16);
    case grad_out_saturates:
      return change_each(own_copy(problem, kGradOut), saturated_to_f16);
    case grad_out_head_wraps:
      return wrap_index(own_copy(problem, kGradOut), kHeadAxis, quirks.limit);
    default:
      return;
  }
}

}  // namespace

Problem as_misread(Problem problem, const Quirks& quirks) {
  misread_indices(problem, quirks);
  misread_numbers(problem, quirks);
  if (problem.has_gradients()) {
    misread_grad_out(problem, quirks);
  }
  return problem;
}

}  // namespace attncheck::faults
