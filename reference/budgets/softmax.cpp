// Softmax's outputs and budgets, from the sums of the tiled sweep.
#include <algorithm>

#include "core/parallel.h"
#include "reference/budgets/budgets.h"
#include "reference/budgets/error_model.h"
#include "reference/budgets/sigmoid.h"
#include "reference/budgets/softmax_model.h"
#include "reference/budgets/softmax_panel.h"
#include "reference/quantized/softmax.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

using fast::kPanelWidth;

// The query heads that read one key head.
void sweep_key_head(ForwardSweep& shared, int64_t b, int64_t key_head) {
  const Problem& problem = shared.problem;
  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("Hkv");
  const int64_t first_head = std::max<int64_t>(key_head * group - heads.first, 0);
  const int64_t end_head = std::min((key_head + 1) * group - heads.first, problem.dim("Hq"));
  const int64_t panels = (problem.dim("Lq") + kPanelWidth - 1) / kPanelWidth;
  if (end_head <= first_head || panels == 0) {
    return;
  }
  KeyHead head(problem, b, key_head, KeyHead::Sizes::left_out);
  if (shared.wanted == Wanted::floors) {
    head.singles = fast::singles_of(head.k, head.v);
  }
  parallel_for((end_head - first_head) * panels, [&](int64_t i) {
    // Last rows first: under a causal mask they take longest.
    const int64_t first = (panels - 1 - i % panels) * kPanelWidth;
    sweep_panel(shared, head, {b, first_head + i / panels, first});
  });
}

void take_lse_without_sinks(Problem problem, const Precision& precision, ClosedForm& form) {
  problem.inputs.erase("sinks");
  ClosedForm alone = softmax_budget(problem, precision);
  form.allowances.outputs.at("lse") = std::move(alone.allowances.outputs.at("lse"));
  // Both read the same keys, so `form` loses its values too if this has none.
  if (!alone.values.empty()) {
    form.values.at("lse") = alone.values.at("lse");
  }
}

double softmax_work(const Problem& problem) {
  const double queries = count_of(problem, "q") / size_of(problem, "D");
  // About one step in four is a function, or as slow as one.
  const double mod_work = problem.mods.score ? problem.mods.score->size() * kFunctionWork / 4 : 0;
  const double per_key = size_of(problem, "D") + size_of(problem, "Dv") + kFunctionWork + mod_work;
  return queries * size_of(problem, "Lk") * per_key;
}

ClosedForm sweep_problem(const Problem& problem, const Precision& precision, Wanted wanted) {
  if (has_sigmoid_weights(problem.params)) {
    return sigmoid_budget(problem, precision);
  }
  const ErrorModel model(problem, precision);
  ClosedForm form;
  for (const TensorSpec& spec : problem.output_specs) {
    form.values[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    Allowance& allowance = form.allowances.outputs[spec.name] = allowance_for(spec);
    allowance.longest_sum = static_cast<double>(problem.dim("Lk"));
    allowance.may_lean = weights_may_lean(problem, model);
  }
  if (wanted == Wanted::floors) {
    Shape shape = problem.output_spec("out").shape;
    shape[2] = rows_fitted_for_scale(problem).size();
    form.allowances.outputs.at("out").scale_slopes.assign(element_count(shape), NAN);
  }
  ForwardSweep shared{problem, model, form, wanted};
  const int64_t key_heads = problem.dim("Hkv");
  const auto sweep = [&](int64_t i) { sweep_key_head(shared, i / key_heads, i % key_heads); };
  // Threads take whole heads where each has too few panels to share, or where there are enough
  // heads to go round and each takes under 100 MB.
  const bool many_small_heads =
      problem.dim("B") * key_heads >= int64_t{4} * thread_count() &&
      problem.dim("Lk") * (problem.dim("D") + problem.dim("Dv")) <= 1 << 21;
  if (problem.dim("Lq") <= kPanelWidth || many_small_heads) {
    parallel_for(problem.dim("B") * key_heads, sweep);
  } else {
    for (int64_t i = 0; i < problem.dim("B") * key_heads; ++i) {
      sweep(i);
    }
  }
  if (problem.find("sinks") != nullptr && !problem.params.flag("lse_sinks")) {
    take_lse_without_sinks(problem, precision, form);
  }
  if (shared.read_wild) {
    form.values.clear();
  }
  form.allowances.out_of_range = shared.range.overflow(precision);
  form.is_floor = shared.is_floor;
  return form;
}

}  // namespace

ClosedForm softmax_budget(const Problem& problem, const Precision& precision) {
  return sweep_problem(problem, precision, Wanted::budgets);
}

ClosedForm softmax_floor(const Problem& problem, const Precision& precision) {
  const bool may_gain = has_many_scores(problem) && problem.dim("Lq") >= kPanelWidth;
  const bool takes_floors = may_gain && byte_size(problem.storage) == 2;
  return sweep_problem(problem, precision, takes_floors ? Wanted::floors : Wanted::budgets);
}

Range rows_fitted_for_scale(const Problem& problem) {
  // The last rows see most keys under a causal mask, and so many pin a scale to well under 1%.
  constexpr int64_t kMostFittedRows = 256;
  const int64_t length = problem.dim("Lq");
  return {std::max<int64_t>(length - kMostFittedRows, 0), length};
}

TensorMap softmax_answers(const Problem& problem) {
  const Precision precision = Contract::strict().for_storage(problem.storage);
  return sweep_problem(problem, precision, Wanted::answers).values;
}

Entry softmax_entry() {
  return {.work = softmax_work,
          .closed_form = softmax_budget,
          .of_gradients = softmax_gradient_budget,
          .add_quantization = add_quantized_softmax,
          .floor = softmax_floor};
}

}  // namespace attncheck::reference
