// From the text of a score_mod or a mask_mod to its steps. Reading runs none of them.
#pragma once

#include <string_view>
#include <vector>

#include "core/expressions/expression.h"

namespace attncheck::expressions {

// T5's buckets, the longest function known here, take 300 characters, 60 steps and 8 levels.
inline constexpr size_t kMostCharacters = 16'384;
inline constexpr int kMostSteps = 1024;
inline constexpr int kMostDepth = 64;

enum class Purpose { score_mod, mask_mod };

// Views of the text: its names, numbers and operators.
std::vector<std::string_view> tokens_of(std::string_view text);

// The result is real for a score_mod, and a truth value for a mask_mod.
Expression read_expression(std::string_view text, Purpose purpose, const CapturedTensors& captured);

}  // namespace attncheck::expressions
