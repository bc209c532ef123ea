#include "reference/gpu/solver.h"

#include <cmath>
#include <numbers>
#include <optional>
#include <utility>

#include "reference/budgets/error_model.h"
#include "reference/gpu/coverage.h"
#include "reference/gpu/sweeps.h"

namespace attncheck::reference::gpu {
namespace {

// In the CPU oracle's order: the forward pass before the backward one, and in each the roles before
// the outputs.
std::optional<std::string> overflow_in(const Findings& found, const Layout& layout,
                                       const Precision& precision) {
  RangeWatch forward;
  forward.note(Role::query, layout.largest_query() * std::numbers::log2e);
  forward.note(Role::score, found.score);
  forward.note(Role::accumulator, found.accumulator);
  forward.note(Role::values, found.values);
  RangeWatch backward;
  backward.note(Role::operand, found.operand);
  backward.note(Role::intermediate, found.intermediate);

  const std::vector<TensorSpec>& specs = layout.problem().output_specs;
  std::optional<std::string> message = forward.overflow(precision);
  for (size_t i = 0; i < specs.size() && !message; ++i) {
    message = is_gradient(specs[i].name) ? backward.overflow(precision) : std::nullopt;
    if (!message) {
      message = overflow_message(specs[i].name.c_str(), found.outputs[i],
                                 precision.of_output(specs[i].dtype));
    }
  }
  return message;
}

}  // namespace

Solver::Solver(Problem problem, Venue venue)
    : problem_(std::move(problem)), venue_(std::move(venue)) {
  require_covered(problem_);
  for (const TensorSpec& spec : problem_.input_specs) {
    Tensor& tensor = problem_.inputs.at(spec.name);
    if (spec.role == TensorRole::mask) {
      tensor = venue_.mirrors.mirrored(tensor.cast(DType::boolean));
    } else if (spec.role != TensorRole::index && spec.role != TensorRole::scale) {
      tensor = venue_.mirrors.mirrored(tensor);
    }
  }
  if (is_packed(problem_)) {
    sequences_ = sequences_of(problem_);
  } else {
    sequences_ = {{0, {0, problem_.dim("Lq")}, {0, problem_.dim("Lk")}, problem_}};
  }
  for (const Sequence& sequence : sequences_) {
    layouts_.emplace_back(*venue_.device, venue_.mirrors, sequence.problem);
  }
  // Below this, a key that is flushed to 0 moves a score by less than the oracle's own share.
  constexpr double kHugeQuery = 0x1p80;
  if (std::ranges::any_of(layouts_,
                          [](const Layout& of) { return of.largest_query() > kHugeQuery; })) {
    throw NotCovered("it does not cover NaN, Inf or huge inputs");
  }
}

Answers Solver::solve(const Precision& precision) const {
  require_covered(precision);
  Answers answers{precision, Memory(*venue_.device)};
  for (const TensorSpec& spec : problem_.output_specs) {
    answers.outputs[spec.name] = answers.memory.zeros<ElementAnswer>(element_count(spec.shape));
  }
  std::vector<Allowances> parts;
  parts.reserve(sequences_.size());
  std::vector<const Allowances*> of_each;
  of_each.reserve(sequences_.size());
  for (const Sequence& sequence : sequences_) {
    of_each.push_back(&parts.emplace_back(solve_sequence(sequence, answers)));
  }
  answers.traits = is_packed(problem_) ? join_traits(problem_, sequences_, of_each) : parts[0];
  return answers;
}

Output Solver::share_of(const Answers& answers, const std::string& output,
                        const Sequence& sequence) const {
  const TensorSpec& spec = problem_.output_spec(output);
  const Shape strides = row_major_strides(spec.shape);
  Output share{.answers = answers.outputs.at(output),
               .axes = axes_of(spec.shape),
               .format = plain_format(answers.precision.of_output(spec.dtype)),
               .steps = steps_of(spec.dtype),
               .number = static_cast<int>(&spec - problem_.output_specs.data())};
  for (const auto& [dim, range] : {std::pair("Lq", sequence.queries), {"Lk", sequence.keys}}) {
    const auto axis = spec.axis_of(dim);
    share.first += axis ? range.begin * strides[*axis] : 0;
  }
  return share;
}

Allowances Solver::solve_sequence(const Sequence& sequence, Answers& answers) const {
  Memory memory(*venue_.device);
  Sweep sweep{
      *venue_.device, layout_of(sequence), answers.precision, {}, memory.zeros<Findings>(1)};
  for (const TensorSpec& spec : problem_.output_specs) {
    sweep.outputs[spec.name] = share_of(answers, spec.name, sequence);
  }
  sweep_forward(sweep);
  if (problem_.has_gradients()) {
    sweep_backward(sweep);
  }
  const Findings found = memory.fetch(sweep.findings)[0];
  if (found.nan_bias > 0) {
    throw NotCovered("it does not cover NaN, Inf or huge inputs");
  }
  if (found.free_row_sends_gradient > 0) {
    throw NotCovered("it does not cover a gradient from an empty row under empty_rows=any");
  }
  answers.has_tied_tops = answers.has_tied_tops || found.tied_top > 0;
  for (auto& [name, allowance] : sweep.traits.outputs) {
    allowance.may_lean = allowance.may_lean || sweep.outputs.at(name).format.truncates;
  }
  sweep.traits.out_of_range = overflow_in(found, sweep.layout, answers.precision);
  return sweep.traits;
}

}  // namespace attncheck::reference::gpu
