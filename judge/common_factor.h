// A wrong factor moves every row of a channel or of a head the same way, while roundings scatter.
// So a fit over many rows finds one that hides inside the expected errors.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "judge/part.h"
#include "judge/places.h"
#include "reference/error_sums.h"
#include "reference/expectation.h"

namespace attncheck {

struct CommonFactor {
  Place place;  // in the expectation's problem
  double factor;
  double allowed;  // how far rounding can move the factor from 1
};

// A channel, in one head or in all, or a head of a recurrent core's `out`.
std::optional<CommonFactor> find_common_factor(reference::Expectation& expectation,
                                               const TensorSpec& output,
                                               std::span<const double> got,
                                               const Contract& contract,
                                               const std::optional<Range>& rows);

// Of each channel of one head. Heads are counted through the batch items.
using ChannelsOfHead = std::function<std::vector<reference::ChannelSums>(int64_t head)>;

// The same from sums. It does not know of repeats in the inputs, which excuse a factor.
std::optional<CommonFactor> fit_common_factor(const Problem& problem, const TensorSpec& output,
                                              const Contract& contract,
                                              const ChannelsOfHead& channels_of);

// Whether a contract lets sums stall or values vanish, which can look like a factor of any size.
bool rounding_may_scale(const Precision& precision);

}  // namespace attncheck
