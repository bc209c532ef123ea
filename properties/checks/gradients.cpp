#include "properties/checks/gradients.h"

#include <algorithm>

#include "properties/checks/concealment.h"
#include "properties/checks/general.h"

namespace attncheck {
namespace {

Case with_grad_out(const Problem& problem, const Tensor& grad_out) {
  Case changed = problem.to_case();
  changed.inputs[kGradOut] = grad_out;
  return changed;
}

void expect_no_gradient(Trial& trial, const Problem& problem, const Concealment& concealment) {
  const std::string when = "with grad_out only on the outputs that cannot see " + concealment.what;
  const auto got = trial.run(problem, when);
  for (const auto& [input, region] : concealment.regions) {
    const std::string name = gradient_of(input);
    if (!got || !got->contains(name)) {
      continue;
    }
    const Tensor& gradient = got->at(name);
    const std::vector<float> inside = region.broadcast_to(gradient.shape()).values<float>();
    const auto tolerance = [&](int64_t i) { return inside[i] != 0 ? 0 : INFINITY; };
    trial.expect_near(name, gradient, Tensor::zeros(DType::f32, gradient.shape()), tolerance, when);
  }
}

}  // namespace

Check hidden_gradients(Subject& subject) {
  const Problem& problem = subject.problem();
  const Tensor& grad_out = problem.input(kGradOut);
  std::vector<std::pair<Problem, Concealment>> plans;
  for (const Concealment& concealment : everything_hidden(subject)) {
    const std::vector<bool> blind =
        protected_outputs(problem, concealment, "hidden-gradients").at("out");
    if (std::ranges::count(blind, true) == 0) {
      continue;
    }
    std::vector<double> values = grad_out.values();
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = blind[i] ? values[i] : 0;
    }
    const Tensor kept = Tensor::from_values(grad_out.dtype(), grad_out.shape(), values);
    plans.emplace_back(validate(with_grad_out(problem, kept)), concealment);
  }
  return [plans = std::move(plans)](Trial& trial) {
    for (const auto& [changed, concealment] : plans) {
      expect_no_gradient(trial, changed, concealment);
    }
  };
}

Check gradient_linearity(Subject& subject) {
  const Problem& problem = subject.problem();
  Names gradients;
  for (const TensorSpec& spec : problem.output_specs) {
    if (is_gradient(spec.name)) {
      gradients.push_back(spec.name);
    }
  }
  return linear_in(subject, kGradOut, gradients,
                   [&](const Tensor& grad_out) { return with_grad_out(problem, grad_out); });
}

}  // namespace attncheck
