// A sequence in several calls must give what one call gives.
#pragma once

#include <vector>

#include "core/slicing.h"
#include "properties/checks/trial.h"

namespace attncheck {

// Consecutive ranges that cover a dimension, with empty and one-token ones, inside --dim.
std::vector<Range> draw_chunks(const Subject& subject, const std::string& dim);

// "3+0+5"
std::string describe_chunks(const std::vector<Range>& chunks);

// For variants that hand states or past keys from one call to the next.
Check state_carry(Subject& subject);

// For softmax: decoding against prefill, and key splits merged through `lse`.
Check softmax_state_carry(Subject& subject);

}  // namespace attncheck
