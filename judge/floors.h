// A verdict from an oracle that may give floors in place of budgets.
#pragma once

#include "judge/judge.h"

namespace attncheck {

// Whose budgets the scores of a pass may be shares of.
enum class Figures { of_own_contract, of_any_contract };

// The outcome and the tightest contract are those that `judge` gives without floors. A result that
// passes the floors of `strict` has passed every looser contract.
Judgement judge_quickly(Expectation& expectation, const TensorMap& got, const Contract& contract,
                        const JudgeOptions& options, Figures figures);

}  // namespace attncheck
