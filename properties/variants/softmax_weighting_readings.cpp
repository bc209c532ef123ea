// The ways in which kernels misread dropout and sigmoid weights.
#include <algorithm>
#include <cmath>

#include "core/weighting.h"
#include "properties/variants/softmax_weighting.h"

namespace attncheck::suites {
namespace {

Tensor each_flipped(const Tensor& flags) {
  std::vector<double> values = flags.values();
  std::ranges::transform(values, values.begin(), [](double flag) { return 1 - flag; });
  return Tensor::from_values(DType::boolean, flags.shape(), values);
}

// The dropped keys are hidden, so that the others' weights sum to 1 again.
Case with_pattern_as_mask(const Problem& problem) {
  const Tensor& keep = problem.input(kKeep);
  std::vector<double> flags = keep.values();
  if (const Tensor* mask = problem.find("mask")) {
    std::ranges::transform(flags, mask->broadcast_to(keep.shape()).values(), flags.begin(),
                           std::multiplies());
  }
  Case masked = without_dropout(problem);
  masked.inputs["mask"] = Tensor::from_values(DType::boolean, keep.shape(), flags);
  return masked;
}

Case with_all_kept(Case reading, const Problem& problem) {
  reading.params = reading.params.with_value_of(kDropoutP, problem.params);
  reading.inputs[kKeep] = Tensor::zeros(DType::boolean, problem.input(kKeep).shape());
  reading.inputs[kKeep].fill(1);
  return reading;
}

void add_dropout_readings(const Problem& problem, Conventions& found) {
  const double rate = dropout_rate(problem.params);
  const Tensor& keep = problem.input(kKeep);
  found.push_back({"no dropout at all", without_dropout(problem)});
  const auto with_rate = [&](double other) {
    Case reading = problem.to_case();
    reading.params = reading.params.with_real(kDropoutP, other);
    return reading;
  };
  // `keep` needs a rate, and this one gives a gain of exactly 1.
  constexpr double kVanishingRate = 1e-300;
  found.push_back({"dropout that does not divide by 1 - dropout_p", with_rate(kVanishingRate)});
  found.push_back({"dropout that divides by dropout_p, not by 1 - dropout_p", with_rate(1 - rate)});
  found.push_back({"dropout that divides by 1 - dropout_p twice", with_rate(rate * (2 - rate))});
  if (keep.size() * byte_size(DType::f64) > kMostCopiedBytes) {
    return;
  }
  const std::string early = "dropout before normalizing, which leaves dropped keys out of the sum";
  found.push_back({early, with_all_kept(with_pattern_as_mask(problem), problem)});
  found.push_back({early + ", with no gain", with_pattern_as_mask(problem)});
  found.push_back(
      {"the gain of dropout with no weight dropped", with_all_kept(problem.to_case(), problem)});
  Case inverted = problem.to_case();
  inverted.inputs[kKeep] = each_flipped(keep);
  found.push_back({"`keep` inverted, so that true drops", inverted});
}

void add_sigmoid_readings(const Problem& problem, Conventions& found) {
  found.push_back({"weight=softmax: it divides by the sum of the weights",
                   with_params(problem, {"weight=softmax"})});
  const Tensor* bias = problem.find("bias");
  const Tensor given = bias != nullptr ? *bias : Tensor::zeros(DType::f64, {1});
  if (problem.dim("Lk") > 1 && given.size() * byte_size(DType::f64) <= kMostCopiedBytes) {
    std::vector<double> values = given.values();
    for (double& value : values) {
      value -= std::log(static_cast<double>(problem.dim("Lk")));
    }
    Case shifted = problem.to_case();
    shifted.inputs["bias"] = Tensor::from_values(DType::f64, given.shape(), values);
    found.push_back({"-ln Lk added to every score. Here that is part of `bias`", shifted});
  }
}

}  // namespace

void add_weighting_readings(const Problem& problem, Conventions& found) {
  if (dropout_rate(problem.params) > 0 && !lacks_pattern(problem)) {
    add_dropout_readings(problem, found);
  }
  if (has_sigmoid_weights(problem.params)) {
    add_sigmoid_readings(problem, found);
  } else {
    found.push_back({"weight=sigmoid", with_params(problem, {"weight=sigmoid"})});
  }
}

}  // namespace attncheck::suites
