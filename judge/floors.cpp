#include "judge/floors.h"

namespace attncheck {

Judgement judge_quickly(Expectation& expectation, const TensorMap& got, const Contract& contract,
                        const JudgeOptions& options) {
  const Judgement verdict = judge(expectation, got, contract, options);
  const Contract tightest = Contract::ladder(expectation.problem().storage).front();
  // Else a floor may have failed a contract that the result meets.
  const bool is_settled =
      verdict.outcome == Outcome::pass && verdict.tightest_contract == tightest.name();
  return is_settled || !expectation.drop_floors() ? verdict
                                                  : judge(expectation, got, contract, options);
}

}  // namespace attncheck
