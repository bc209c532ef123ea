// Putting into words what no convention explains.
#pragma once

#include <vector>

#include "properties/conventions/account.h"

namespace attncheck::conventions {

// The results that are wrong under `contract` too, by topic.
std::vector<LikelyFault> wrong_results(const Account& account, const Contract& contract);

// Errors, crashes and hangs, by kind.
std::vector<LikelyFault> failed_calls(const Sampler& sampler, const Params& conventions);

LikelyFault fault_in(const Failure& failure);

}  // namespace attncheck::conventions
