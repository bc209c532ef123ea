#pragma once

#include <algorithm>

#include "core/slicing.h"

namespace attncheck::reference {

// The query heads that read one of the H key heads, counted within the part that is judged.
inline Range query_heads_of(const Problem& problem, int64_t key_head) {
  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("H");
  const auto judged = [&](int64_t head) {
    return std::clamp<int64_t>(head - heads.first, 0, problem.dim("Hq"));
  };
  return {judged(key_head * group), judged((key_head + 1) * group)};
}

}  // namespace attncheck::reference
