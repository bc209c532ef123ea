// Softmax's gradients and their budgets. With p the weights and dp = grad_out·v:
//   δ = Σ p·dp    ds = p·(dp − δ)    dt = ds·(1 − tanh²)
//   grad.q = scale·Σ dt·k    grad.k = scale·Σ dt·q    grad.v = Σ p·grad_out
// Dropout multiplies dp, and the p in grad.v. With sigmoid weights, ds = p·(1 − p)·dp.
// A kernel may recompute p from `lse`, and take δ as grad_out·out from the rounded `out`.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/parallel.h"
#include "reference/budgets/gradient_form.h"
#include "reference/budgets/softmax_gradient_panel.h"
#include "reference/budgets/softmax_model.h"

namespace attncheck::reference {

LastSum last_sum_of(const GradientModel& shared, const TensorSpec& gradient, Allowance& allowance) {
  const Problem& problem = shared.problem;
  const ErrorModel& model = shared.model;
  const std::string input(differentiated_by(gradient.name));
  const auto rows = static_cast<double>(problem.dim("B") * problem.dim("Hq") * problem.dim("Lq"));
  const auto keys = static_cast<double>(problem.dim("Lk"));
  const bool per_key = input == "k" || input == "v";
  const bool is_option = !per_key && input != "q";
  const auto elements = static_cast<double>(element_count(gradient.shape));
  double terms = per_key ? rows / static_cast<double>(problem.dim("B") * problem.dim("Hkv")) : keys;
  terms = is_option ? rows * keys / elements : terms;
  // The heads of a group may be summed from rounded parts.
  const double roundings =
      model.unit(Role::query) + model.unit(Role::summand) + shared.step +
      std::max({model.narrowing("q"), model.narrowing("k"), model.narrowing(kGradOut)});
  const double relative = std::expm1(roundings + model.a * (terms + kFew));
  const double variance =
      rounding_variance(roundings + shared.operand) + summation_variance(terms + 2, model.u);
  allowance.independent_rows = rows;
  allowance.longest_sum = std::max(terms, keys);
  allowance.may_lean = weights_may_lean(problem, model);
  return {relative, variance, is_option};
}

ClosedForm softmax_gradient_budget(const Problem& problem, const Precision& precision) {
  const GradientModel shared(problem, precision);
  ClosedForm form = empty_gradient_form(problem);
  const int64_t key_heads = problem.dim("B") * problem.dim("Hkv");
  const int64_t group = problem.dim("Hq") / problem.dim("Hkv");
  std::vector<RangeWatch> ranges(key_heads);
  std::atomic<bool> tame = true;
  const auto sweep = [&](int64_t index) {
    const int64_t b = index / problem.dim("Hkv");
    const int64_t key_head = index % problem.dim("Hkv");
    const KeyHead head(problem, b, key_head);
    for (int64_t h = key_head * group; h < (key_head + 1) * group; ++h) {
      for (int64_t first = 0; first < problem.dim("Lq"); first += fast::kPanelWidth) {
        if (!add_panel(shared, head, {b, h, first}, form, ranges[index])) {
          tame = false;
        }
      }
    }
  };
  // Heads add to the gradients of the options that they share, and must do so in one order.
  const bool shares_options = form.values.size() > 3;
  const int64_t tasks = shares_options ? 1 : key_heads;
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t index = task; index < key_heads; index += tasks) {
      sweep(index);
    }
  });
  for (const auto& [name, values] : form.values) {
    Allowance& allowance = form.allowances.outputs.at(name);
    const LastSum last_sum = last_sum_of(shared, problem.output_spec(name), allowance);
    auto* sums = reinterpret_cast<double*>(values.data());
    for (int64_t i = 0; i < std::ssize(allowance.budget); ++i) {
      ElementAnswer answer{sums[i], allowance.budget[i], allowance.sigma[i],
                           allowance.magnitude[i]};
      last_sum.add_to(answer);
      store_answer(answer, i, sums, allowance);
    }
  }
  finish_gradient_form(form, ranges, precision, tame);
  return form;
}

}  // namespace attncheck::reference
