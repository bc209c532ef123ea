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

// The dimension that counts gated_delta's states.
inline const char* state_heads(const Problem& problem) {
  return problem.dims.contains("Hv") ? "Hv" : "H";
}

// The heads that meet in one state of gated_delta.
struct DeltaHeads {
  int64_t key;
  Range queries;
  int64_t first_out;  // each query head has one
};

inline DeltaHeads delta_heads_of(const Problem& problem, int64_t state) {
  if (!problem.dims.contains("Hv")) {
    const Range readers = query_heads_of(problem, state);
    return {state, readers, readers.begin};
  }
  const Origin values = problem.origin("Hv");
  const auto among = [&](const char* dim) {
    return (values.first + state) / (values.whole / problem.dim(dim));
  };
  return {among("H"), {among("Hq"), among("Hq") + 1}, state};
}

// qk_norm adds 1/this to a row's sum of squares.
inline constexpr double kInverseNormEpsilon = 1e6;

}  // namespace attncheck::reference
