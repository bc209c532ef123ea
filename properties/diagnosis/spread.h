// Whether errors look like the rounding that a looser contract allows. That they fit inside it
// proves little, since a small bug does too.
#pragma once

#include <optional>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

// What the errors under the claimed contract can tell, with no further run of the oracle.
bool may_be_rounding(const Evidence& evidence, const Precision& claimed, const Precision& offered);

// `errors` are those of the evidence's output under `offered`.
bool is_spread_as_predicted(const Evidence& evidence, const Errors& errors,
                            const Precision& claimed, const Precision& offered);

struct FactorRange {
  double least;
  double most;
};

// Rounded operands scatter a row's errors, even where they also shrink it. A wrong denominator
// leaves only one factor for each row. Nothing if the errors scatter.
std::optional<FactorRange> factors_of_rows(const Errors& errors);

}  // namespace attncheck
