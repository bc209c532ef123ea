// Failing an output that no rounding could give, whatever its budget says.
#pragma once

#include <optional>
#include <span>

#include "judge/part.h"
#include "reference/expectation.h"
#include "reports/report.h"

namespace attncheck {

// Makes the judgement a failure, and returns true, if `out` has such an element in `rows`.
bool fails_as_impossible(reference::Expectation& expectation, const Contract& contract,
                         std::span<const double> out, const std::optional<Range>& rows,
                         Judgement& judgement);

}  // namespace attncheck
