// The keys that mask_mod hides from a query, or that score_mod takes to −∞ whatever their scores.
#pragma once

#include <optional>
#include <span>

#include "reference/mods/running_error.h"

namespace attncheck::reference {

class HiddenByMods {
 public:
  explicit HiddenByMods(const Mods& mods);

  bool may_hide() const { return mask_ || score_; }

  // One query against the keys from the position's own on.
  void evaluate(const expressions::Position& first, int64_t keys);

  // The name of the one that hides it, or null. `key` counts from the first of those.
  const char* hider_of(int64_t key) const;

 private:
  const Mods& mods_;
  std::optional<ExactSteps> mask_;
  std::optional<RunningError> score_;
  std::vector<Rounded> any_scores_;
};

}  // namespace attncheck::reference
