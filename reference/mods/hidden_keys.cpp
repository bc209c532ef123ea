#include "reference/mods/hidden_keys.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

// The oracle finds any other −∞ when it has the score.
bool may_give_infinity(const expressions::Expression& expression) {
  using expressions::Op;
  const auto is_source = [&](int number) {
    const expressions::Step& step = expression[number];
    if (step.op == Op::lookup) {
      return std::isinf(step.table->least) || std::isinf(step.table->most);
    }
    return step.op == Op::number ? std::isinf(step.number)
                                 : step.op == Op::log || step.op == Op::log2;
  };
  return std::ranges::any_of(expression.needed_by({expression.result}, /*through_exact=*/false),
                             is_source);
}

}  // namespace

HiddenByMods::HiddenByMods(const Mods& mods) : mods_(mods) {
  if (mods.mask) {
    mask_.emplace(*mods.mask, std::vector{mods.mask->result});
  }
  if (mods.score && may_give_infinity(*mods.score)) {
    score_.emplace(*mods.score, std::vector{mods.score->result}, StepRounding());
  }
}

void HiddenByMods::evaluate(const expressions::Position& first, int64_t keys) {
  if (mask_) {
    mask_->evaluate(first, keys);
  }
  if (score_) {
    any_scores_.assign(keys, {.value = 0, .error = Rounded::kLargestScore});
    score_->evaluate(first, any_scores_);
  }
}

const char* HiddenByMods::hider_of(int64_t key) const {
  if (mask_ && mask_->at(mods_.mask->result, key) == 0) {
    return kMaskMod;
  }
  if (!score_) {
    return nullptr;
  }
  const Rounded& score = score_->at(mods_.score->result, key);
  return score.value == -INFINITY && score.error == 0 ? kScoreMod : nullptr;
}

}  // namespace attncheck::reference
