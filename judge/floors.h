// A verdict from an oracle that may give floors in place of budgets.
#pragma once

#include "judge/judge.h"

namespace attncheck {

// The outcome and the tightest contract are those that `judge` gives without floors.
Judgement judge_quickly(Expectation& expectation, const TensorMap& got, const Contract& contract,
                        const JudgeOptions& options);

}  // namespace attncheck
