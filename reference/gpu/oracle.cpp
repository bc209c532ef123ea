#include "reference/gpu/oracle.h"

#include "reference/budgets/error_model.h"
#include "reference/gpu/self_check.h"

namespace attncheck::reference::gpu {

std::shared_ptr<const Answers> Oracle::answers(const Contract& contract) {
  // Each takes 32 bytes for an element: the claimed contract's, and one rung of the ladder.
  constexpr size_t kMostKept = 2;
  const Precision precision = contract.for_storage(problem().storage);
  for (const auto& known : kept_) {
    if (known->precision == precision) {
      return known;
    }
  }
  if (kept_.size() == kMostKept) {
    kept_.pop_back();
  }
  const auto fresh = std::make_shared<const Answers>(solver_.solve(precision));
  check_samples(solver_, *fresh, contract);
  return kept_.emplace_back(fresh);
}

Delegated Oracle::download(const Contract& contract) {
  const auto solved = answers(contract);
  Delegated all{.oracle = solver_.venue().oracle_name(), .allowances = solved->traits};
  for (const TensorSpec& spec : problem().output_specs) {
    const Tensor values = all.outputs[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    Allowance& allowance = all.allowances.outputs.at(spec.name);
    allowance.budget = allowance.sigma = allowance.magnitude = std::vector<double>(values.size());
    int64_t position = 0;
    for (const ElementAnswer& answer : solved->fetch(spec.name, 0, values.size())) {
      store_answer(answer, position++, reinterpret_cast<double*>(values.data()), allowance);
    }
  }
  return all;
}

}  // namespace attncheck::reference::gpu
