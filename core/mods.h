// Softmax's score_mod and mask_mod. A kernel has them built in, and a case states them.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace attncheck {

class Params;

namespace expressions {
class Expression;
}

inline constexpr const char* kScoreMod = "score_mod";
inline constexpr const char* kMaskMod = "mask_mod";

struct Mods {
  // Each is null where the parameter is not set.
  std::shared_ptr<const expressions::Expression> score = {};
  std::shared_ptr<const expressions::Expression> mask = {};
  // The `b` of batch item 0, in a problem that is one item or one sequence of another.
  int64_t first_item = 0;

  // Whether either depends on the place along a dimension: B, N, Hq, Hkv, Lq or Lk.
  bool vary_along(std::string_view dim) const;
};

// Refuses an expression that is not valid.
Mods read_mods(const Params& params);

}  // namespace attncheck
