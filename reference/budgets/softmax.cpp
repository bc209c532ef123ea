// Softmax's outputs and budgets, from the sums of the tiled sweep.
#include <algorithm>
#include <deque>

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

// The work on one precision.
struct Pass {
  Pass(const Problem& problem, const Precision& given, Wanted wanted)
      : precision(given), model(problem, precision), shared{problem, model, form, wanted} {}

  Precision precision;
  ErrorModel model;
  ClosedForm form;
  ForwardSweep shared;
};

// The query heads that read one key head.
void sweep_key_head(std::deque<Pass>& passes, int64_t b, int64_t key_head) {
  const Problem& problem = passes.front().shared.problem;
  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("Hkv");
  const int64_t first_head = std::max<int64_t>(key_head * group - heads.first, 0);
  const int64_t end_head = std::min((key_head + 1) * group - heads.first, problem.dim("Hq"));
  const int64_t panels = (problem.dim("Lq") + kPanelWidth - 1) / kPanelWidth;
  if (end_head <= first_head || panels == 0) {
    return;
  }
  KeyHead head(problem, b, key_head, KeyHead::Sizes::left_out);
  if (passes.front().shared.wanted == Wanted::floors) {
    head.singles = fast::singles_of(head.k, head.v);
  }
  parallel_for((end_head - first_head) * panels, [&](int64_t i) {
    // Last rows first: under a causal mask they take longest.
    const int64_t first = (panels - 1 - i % panels) * kPanelWidth;
    for (Pass& pass : passes) {
      sweep_panel(pass.shared, head, {b, first_head + i / panels, first});
    }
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

void make_room(Pass& pass) {
  const Problem& problem = pass.shared.problem;
  for (const TensorSpec& spec : problem.output_specs) {
    pass.form.values[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    Allowance& allowance = pass.form.allowances.outputs[spec.name] = allowance_for(spec);
    allowance.longest_sum = static_cast<double>(problem.dim("Lk"));
    allowance.may_lean = weights_may_lean(problem, pass.model);
  }
  if (pass.shared.wanted == Wanted::floors) {
    Shape shape = problem.output_spec("out").shape;
    shape[2] = rows_fitted_for_scale(problem).size();
    pass.form.allowances.outputs.at("out").scale_slopes.assign(element_count(shape), NAN);
  }
}

void sweep_heads(const Problem& problem, std::deque<Pass>& passes) {
  const int64_t key_heads = problem.dim("Hkv");
  const auto sweep = [&](int64_t i) { sweep_key_head(passes, i / key_heads, i % key_heads); };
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
}

ClosedForm finished(Pass& pass) {
  const Problem& problem = pass.shared.problem;
  if (problem.find("sinks") != nullptr && !problem.params.flag("lse_sinks")) {
    take_lse_without_sinks(problem, pass.precision, pass.form);
  }
  if (pass.shared.read_wild) {
    pass.form.values.clear();
  }
  pass.form.allowances.out_of_range = pass.shared.range.overflow(pass.precision);
  pass.form.is_floor = pass.shared.is_floor;
  return std::move(pass.form);
}

std::vector<ClosedForm> sweep_problem(const Problem& problem,
                                      const std::vector<Precision>& precisions, Wanted wanted) {
  std::vector<ClosedForm> forms;
  if (has_sigmoid_weights(problem.params)) {
    for (const Precision& precision : precisions) {
      forms.push_back(sigmoid_budget(problem, precision));
    }
    return forms;
  }
  std::deque<Pass> passes;
  for (const Precision& precision : precisions) {
    make_room(passes.emplace_back(problem, precision, wanted));
  }
  sweep_heads(problem, passes);
  for (Pass& pass : passes) {
    forms.push_back(finished(pass));
  }
  return forms;
}

ClosedForm sweep_once(const Problem& problem, const Precision& precision, Wanted wanted) {
  return std::move(sweep_problem(problem, {precision}, wanted).front());
}

std::vector<ClosedForm> softmax_budgets(const Problem& problem,
                                        const std::vector<Precision>& precisions) {
  return sweep_problem(problem, precisions, Wanted::budgets);
}

bool gains_from_floors(const Problem& problem) {
  return has_many_scores(problem) && problem.dim("Lq") >= kPanelWidth &&
         byte_size(problem.storage) == 2;
}

}  // namespace

ClosedForm softmax_budget(const Problem& problem, const Precision& precision) {
  return sweep_once(problem, precision, Wanted::budgets);
}

ClosedForm softmax_floor(const Problem& problem, const Precision& precision) {
  const Wanted wanted = gains_from_floors(problem) ? Wanted::floors : Wanted::budgets;
  return sweep_once(problem, precision, wanted);
}

Range rows_fitted_for_scale(const Problem& problem) {
  // The last rows see most keys under a causal mask, and so many pin a scale to well under 1%.
  constexpr int64_t kMostFittedRows = 256;
  const int64_t length = problem.dim("Lq");
  return {std::max<int64_t>(length - kMostFittedRows, 0), length};
}

TensorMap softmax_answers(const Problem& problem) {
  const Precision precision = Contract::strict().for_storage(problem.storage);
  return sweep_once(problem, precision, Wanted::answers).values;
}

Entry softmax_entry() {
  return {.work = softmax_work,
          .closed_form = softmax_budget,
          .of_gradients = softmax_gradient_budget,
          .add_quantization = add_quantized_softmax,
          .floor = softmax_floor,
          .gains_from_floors = gains_from_floors,
          .closed_forms = softmax_budgets};
}

}  // namespace attncheck::reference
