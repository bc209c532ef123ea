// Keys that no query sees, as in the unwritten part of a cache.
#pragma once

#include "properties/checks/concealment.h"

namespace attncheck {

std::vector<Concealment> unused_softmax_keys(const Subject& subject);
std::vector<Concealment> unused_past_keys(const Subject& subject);

}  // namespace attncheck
