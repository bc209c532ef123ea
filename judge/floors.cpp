#include "judge/floors.h"

namespace attncheck {

Judgement judge_quickly(Expectation& expectation, const TensorMap& got, const Contract& contract,
                        const JudgeOptions& options, Figures figures) {
  const DType storage = expectation.problem().storage;
  const Contract strict = Contract::strict();
  const Precision claimed = contract.for_storage(storage);
  const bool is_strict = claimed == strict.for_storage(storage);
  const bool may_stand_in =
      figures == Figures::of_any_contract && is_no_looser(strict.for_storage(storage), claimed);
  if ((is_strict || may_stand_in) && expectation.take_floors()) {
    JudgeOptions only_strict = options;
    only_strict.find_tightest = false;
    Judgement verdict = judge(expectation, got, strict, only_strict);
    if (verdict.outcome == Outcome::pass) {
      verdict.tightest_contract = strict.name();
      verdict.scored_under = is_strict ? std::nullopt : verdict.tightest_contract;
      return verdict;
    }
  }
  expectation.drop_floors();
  if (options.find_tightest) {
    expectation.prepare(strict, contract);
  }
  return judge(expectation, got, contract, options);
}

}  // namespace attncheck
