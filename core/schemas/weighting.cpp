// Softmax's `weight`, and its dropout.
#include "core/weighting.h"

#include "core/schemas/schemas.h"

namespace attncheck::schemas {

Variant with_weighting(Variant softmax) {
  softmax.params.insert(
      softmax.params.end(),
      {{.name = kWeight,
        .kind = Kind::word,
        .default_value = R"("softmax")",
        .words = {"softmax", "sigmoid"},
        .on_request = true},
       {.name = kDropoutP,
        .kind = Kind::non_negative,
        .default_value = "0",
        .other_names = {"p_dropout", "dropout_rate"},
        .on_request = true},
       {.name = kDropoutSeed, .kind = Kind::count, .default_value = "0", .on_request = true}});
  softmax.inputs.push_back(
      {kKeep, {"B", "Hq", "Lq", "Lk"}, TensorRole::mask, {TensorTrait::on_request}});
  softmax.claims.push_back({"dropout"});

  const auto has_sigmoids = [](const Problem& one) { return has_sigmoid_weights(one.params); };
  const auto is_to_be_drawn = [](const Problem& one) {
    return lacks_pattern(one) || (dropout_rate(one.params) > 0 && one.given.has(kDropoutSeed));
  };
  const auto is_given = [](const Problem& one) {
    return dropout_rate(one.params) > 0 && !lacks_pattern(one);
  };
  softmax.specialties.insert(softmax.specialties.end(),
                             {{kWeight, {kWeight}, has_sigmoids},
                              {kDropoutSeed, {kDropoutSeed, kDropoutP}, is_to_be_drawn},
                              {kKeep, {kKeep, kDropoutP}, is_given}});
  return softmax;
}

void declare_weighting(Binder& binder) {
  const double rate = dropout_rate(binder.params());
  if (rate >= 1) {
    refuse("parameter 'dropout_p': expected the share of weights to drop, below 1, found {}", rate);
  }
  const Tensor* keep = binder.optional(kKeep);
  if (keep != nullptr && rate == 0 && find_element(*keep, [](double kept) { return kept == 0; })) {
    refuse(
        "tensor 'keep' drops weights, but dropout_p is 0. Give the rate that the kernel was "
        "called with, as in --param dropout_p=0.1");
  }
  if (has_sigmoid_weights(binder.params()) && binder.has("sinks")) {
    refuse("tensor 'sinks' cannot go with weight=sigmoid, which has no sum for a sink to join");
  }
}

}  // namespace attncheck::schemas
