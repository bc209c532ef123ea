// What the wrong part of an output holds, where no formula gives it.
#pragma once

#include <optional>
#include <string>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

// The garbage that fills new memory while a user's kernel runs, or what other memory looks like.
std::optional<std::string> looks_unwritten(const Evidence& evidence);

std::optional<std::string> holds_zeros(const Evidence& evidence);

std::optional<std::string> has_scaled_rows(const Evidence& evidence);

// The right values in another order, or the right values of other rows.
std::optional<std::string> looks_misplaced(const Evidence& evidence);

}  // namespace attncheck
