// From a recipe to a problem.
#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/weighting.h"
#include "properties/gate/schedule.h"
#include "properties/presentations/presentation_suite.h"
#include "properties/variants/magnitudes.h"
#include "reference/empty_rows.h"

namespace attncheck {
namespace {

Problem validated(const Draft& draft, const Limits& limits) {
  Case drawn = draft.drawn();
  drawn.params = drawn.params.merged(limits.params);
  return validate(drawn);
}

// Training sends nothing back through padding.
void silence_empty_rows(const Problem& forward, const Tensor& grad_out) {
  Expectation expectation(validate(without_dropout(forward)), /*digits50_work=*/0);
  const std::vector<bool> empty = reference::empty_rows_in(expectation.outputs());
  const Tensor rows = grad_out.reshape({std::ssize(empty), grad_out.dim(-1)});
  for (int64_t row = 0; row < std::ssize(empty); ++row) {
    if (empty[row]) {
      rows.select(0, row).fill(0);
    }
  }
}

void add_grad_out(Draft& draft, const Problem& forward) {
  const Shape shape = forward.output_specs[0].shape;
  // One-hot rows make grad.v a readout of the weights, as one-hot values do for `out`.
  const Fill fill =
      draft.probe().readout ? one_hot(shape.back()) : gaussian(suites::grad_out_size(draft));
  const Tensor grad_out = draft.add(kGradOut, shape, draft.dtype(), fill);
  if (reference::frees_empty_rows(forward)) {
    silence_empty_rows(forward, grad_out);
  }
}

void require_capacity(const Draft& draft, const Problem& originals,
                      const reference::Copies* copies) {
  const auto elements = [&](const std::vector<TensorSpec>& specs) {
    double total = 0;
    for (const TensorSpec& spec : specs) {
      const Shape shape = copies != nullptr ? copies->whole_shape(spec) : spec.shape;
      total += std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
    }
    return total;
  };
  draft.require_room("input elements", elements(originals.input_specs), draft.capacity().inputs);
  // The limit is for budgets, and an exact variant has none.
  if (!originals.variant->is_exact) {
    draft.require_room("output elements", elements(originals.output_specs),
                       draft.capacity().outputs);
  }
}

}  // namespace

Generated generate(const Recipe& recipe, const Limits& limits) {
  Limits narrowed = limits;
  const auto named = recipe.choices.empty() ? recipe.named_size : std::nullopt;
  if (named) {
    narrowed.dims = limits.dims.with_only(named->first, named->second);
  }
  const Params claimed = claim_of(find_variant(recipe.variant), recipe.property).value_or(Params());
  Draft draft(recipe, narrowed, claimed.merged(limits.params));
  suite_for(recipe.variant).draw(draft);
  if (recipe.gradients) {
    add_grad_out(draft, validated(draft, limits));
  }
  const Presenter present = draw_presentation(draft);
  if (const auto store = suite_for(recipe.variant).store) {
    store(draft);
  }
  Generated generated{{}, validated(draft, limits)};
  if (const auto& whole = draft.copied_to()) {
    generated.copies = std::make_shared<reference::Copies>(generated.problem, whole->batch,
                                                           whole->heads, recipe.seed);
  }
  require_capacity(draft, generated.problem, generated.copies.get());
  if (generated.copies) {
    generated.problem = validate(generated.copies->whole_case());
  }
  if (present) {
    // Read back as a file is, so that a replay sees just what the gate saw.
    generated.problem = validate(present(generated.problem));
  }
  generated.recipe = draft.recipe();
  if (const auto objection = limits.objection(generated.problem)) {
    refuse("{}: {}", recipe.variant, *objection);
  }
  const Dims& dims = as_read(generated.problem).dims;
  if (!limits.dims.allows_all(dims)) {
    refuse("{}: {} is outside --dim", recipe.variant, as_read(generated.problem).describe_dims());
  }
  if (named && (!dims.contains(named->first) || dims.at(named->first) != named->second)) {
    refuse("{}: no case that fits the other limits has it", recipe.variant);
  }
  return generated;
}

Generated generate_first_fit(Recipe recipe, const Limits& limits) {
  // Limits that one draw in ten fits are missed here once in 30 times.
  constexpr int kAttempts = 32;
  std::optional<std::string> too_large;
  for (int attempt = 1;; ++attempt) {
    try {
      return generate(recipe, limits);
    } catch (const TooLarge& error) {
      too_large = fmt::format("{}: no case fits --dim: {}", recipe.variant, error.what());
    } catch (const InputError&) {
      if (attempt == kAttempts && !too_large) {
        throw;
      }
    }
    if (attempt == kAttempts) {
      throw TooLarge(*too_large);
    }
    recipe.seed = mix(recipe.seed, attempt);
    // What the probe prefers may be just what the limits rule out.
    if (attempt >= kAttempts / 4) {
      recipe.probe.preferred = {};
      recipe.real = false;
    }
  }
}

}  // namespace attncheck
