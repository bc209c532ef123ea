#include "properties/diagnosis/narrowed.h"

#include <fmt/core.h>

#include <memory>

#include "core/slicing.h"
#include "judge/part.h"
#include "reference/table.h"

namespace attncheck {
namespace {

// Multiply-adds of the formula. One core needs about a second for a budget of so many.
constexpr double kMostDiagnosedWork = 4e9;

// Gradients sum over the query heads of a group, so that group becomes a case of its own.
Narrowed narrow_to_group(const Witness& whole, int64_t head) {
  const Problem& problem = whole.problem;
  const int64_t group = problem.dim("Hq") / problem.dim("Hkv");
  const Range key_heads{head / group, head / group + 1};
  const Range heads{key_heads.begin * group, key_heads.end * group};
  Case cut = slice_problem(slice_problem(problem, "Hq", heads), "Hkv", key_heads).to_case();
  cut.example = nullptr;
  Witness witness{validate(cut), {}, whole.grading};
  for (const auto& [name, tensor] : whole.outputs) {
    const TensorSpec& spec = problem.output_spec(name);
    // The gradient of a bias that all heads share is no sum of this group's.
    const auto axis = spec.axis_of("Hq");
    if (spec.axis_of("Hkv") || (axis && spec.shape[*axis] == problem.dim("Hq"))) {
      witness.outputs[name] =
          slice_along(spec, slice_along(spec, tensor, "Hq", heads), "Hkv", key_heads);
    }
  }
  return {witness, fmt::format("the case is large, so what follows is about key head {} and its "
                               "query heads {}..{} alone, which it numbers from 0",
                               key_heads.begin, heads.begin, heads.end - 1)};
}

}  // namespace

std::optional<Narrowed> narrow_to_head(const Witness& whole, int64_t head) {
  const Problem part = oracle_part(whole.problem, whole.part);
  // The way back has two products for each one on the way there.
  const double passes = part.has_gradients() ? 4 : 1;
  const int64_t pieces = part.dim(part.has_gradients() ? "Hkv" : "Hq");
  if (pieces == 1 ||
      passes * reference::entry_for(part.variant->name).work(part) <= kMostDiagnosedWork) {
    return std::nullopt;
  }
  Narrowed narrowed{whole};
  if (part.has_gradients()) {
    narrowed = narrow_to_group(whole, head);
  } else {
    const int64_t in_whole = part.origin("Hq").first + head;
    narrowed.witness.part.heads = Range{in_whole, in_whole + 1};
    narrowed.note =
        fmt::format("the case is large, so what follows is about head {} alone", in_whole);
  }
  Witness& witness = narrowed.witness;
  witness.expectation = std::make_shared<Expectation>(oracle_part(witness.problem, witness.part),
                                                      /*digits50_work=*/0);
  return narrowed;
}

}  // namespace attncheck
