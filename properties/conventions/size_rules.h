// From the sizes that were tried to a rule for --dim.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "core/tensor.h"

namespace attncheck::conventions {

// Whether each size that was tried is to be left in.
using TriedSizes = std::map<int64_t, bool>;

// Such as "64,128" or "128n". It allows every size that is to be left in. Nothing if all are, or if
// the others follow no rule.
std::optional<std::string> rule_for(const TriedSizes& tried);

// The sizes to try before that rule can be trusted: its two ends, and the gaps of a list. Empty
// once there are none.
Shape sizes_to_confirm(const TriedSizes& tried);

}  // namespace attncheck::conventions
