// Offering a looser contract. A small bug fits one too, so the offer is tested first.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

// The further cases on which a kernel failed, made again on demand.
struct OtherFailures {
  int64_t count = 0;
  std::function<std::optional<Witness>(int64_t)> make = {};  // nothing if the kernel did not run
  bool share_one_type = true;                                // with the witnesses
};

struct Advice {
  Contract contract;
  std::string text;
};

// The sort of rounding that the diagnosis has found by other means.
enum class Suspicion { any, truncation, narrow_values };

// The narrowest change of `claimed` that predicts errors of this size, in these places, and under
// which the witnesses pass and no other failure fails.
std::optional<Advice> advise_contract(const std::vector<Evidence>& cases, const Contract& claimed,
                                      const OtherFailures& others, Deadline deadline,
                                      Suspicion suspicion = Suspicion::any);

}  // namespace attncheck
