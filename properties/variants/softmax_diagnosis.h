// What explains a wrong softmax: the conventions near a case, and why a key is hidden.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck {

Conventions softmax_conventions(const Problem& problem);

std::optional<std::string> softmax_hidden_by(const Problem& problem, const Shape& row, int64_t key);

}  // namespace attncheck
