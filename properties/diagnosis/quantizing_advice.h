// The narrowest contract for a softmax kernel that quantizes inside and has not said so.
#pragma once

#include "properties/diagnosis/advice.h"

namespace attncheck {

struct QuantizingContract {
  Contract contract;
  std::string habit;  // follows "a kernel that"
  int64_t tried;      // failing cases, of which none fails under it
  bool is_shown;      // on varied inputs, and not only on patterned ones
};

// It allows only what some failing case's errors are seen to follow.
std::optional<QuantizingContract> find_quantizing_contract(const std::vector<Evidence>& cases,
                                                           const Contract& claimed,
                                                           const OtherFailures& others,
                                                           Deadline deadline);

}  // namespace attncheck
