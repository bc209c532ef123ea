// Where an expression has a value: its indices lie inside their tensors, and its integers are
// neither divided by 0 nor too large. Intervals settle that for many positions at a time.
#pragma once

#include <optional>
#include <string>

#include "core/expressions/expression.h"

namespace attncheck::expressions {

// The positions from `first` to `last`, with both.
struct Box {
  Position first;
  Position last;
};

struct Survey {
  std::optional<std::string> gap;  // what goes wrong at some position, and where
  bool is_complete = true;         // false if the search gave up first
};

enum class NegativeIndex { counts_from_the_end, is_outside };

Survey survey(const Expression& expression, const Box& box,
              NegativeIndex negative = NegativeIndex::counts_from_the_end);

// "b=0 h=1 q_idx=7 kv_idx=3"
std::string describe_position(const Position& position);

}  // namespace attncheck::expressions
