// score_mod and mask_mod, for one pair at a time. Each step is rounded as PyTorch rounds it.
#pragma once

#include "core/expressions/expression.h"
#include "core/mods.h"

namespace attncheck::loop {

// A value, and its derivative by the score.
struct Sloped {
  double value;
  double slope = 0;
};

struct HeadMods {
  const Mods* mods = nullptr;
  int64_t item = 0;
  int64_t head = 0;

  bool changes_scores() const { return mods != nullptr && mods->score; }
  bool hides_keys() const { return mods != nullptr && mods->mask; }
  bool hides(int64_t query, int64_t key) const;

  // What depends on the score is held in `type`.
  Sloped modify(int64_t query, int64_t key, double score, DType type) const;
};

}  // namespace attncheck::loop
