// A diagnosis takes many runs of the CPU oracle. For a big failure that the GPU oracle has found,
// it is made on the heads concerned.
#pragma once

#include <optional>
#include <string>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

struct Narrowed {
  Witness witness;
  std::string note;  // what the diagnosis is about
};

// Nothing if the whole is small enough. `head` is a query head of the witness's part.
std::optional<Narrowed> narrow_to_head(const Witness& whole, int64_t head);

}  // namespace attncheck
