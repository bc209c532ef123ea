#include "judge/local_grade.h"

#include <gtest/gtest.h>

#include "core/testing.h"
#include "judge/judge.h"
#include "properties/generators/fill.h"

namespace attncheck {
namespace {

using testing::softmax_case;

// The right answer, with each row moved by some number of its expected errors.
Judgement judge_moved_rows(Expectation& expectation, const std::function<double(int64_t)>& move) {
  const Tensor& right = expectation.outputs().at("out");
  const auto& sigma = expectation.allowances(Contract::fused()).outputs.at("out").sigma;
  std::vector<double> values = right.values();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] += sigma[i] * move(i / right.dim(-1));
  }
  const Tensor out = Tensor::from_values(DType::f64, right.shape(), values);
  return judge(expectation, {{"out", out}}, Contract::fused(), {.find_tightest = false});
}

std::vector<double> gaussians(int64_t count) {
  return make_tensor(DType::f64, {count}, 7, gaussian()).values();
}

TEST(LocalGrade, AMillionRowsThatEachErrAsOneGiveNoFalseAlarm) {
  constexpr int64_t kRows = 1 << 20;
  Expectation expectation(validate(softmax_case(DType::f32, 4, kRows / 4, 4, 4)), 0);
  const std::vector<double> moves = gaussians(kRows);
  const OutputScore score =
      judge_moved_rows(expectation, [&](int64_t row) { return moves[row]; }).scores[0];
  EXPECT_NEAR(*score.grade, 1, 0.01);
  EXPECT_FALSE(score.grade_is_high()) << score.local->group;
}

TEST(LocalGrade, FindsOneTileThatTheOverallGradeHides) {
  Expectation expectation(validate(softmax_case(DType::bf16, 4, 1024, 512, 16)), 0);
  const std::vector<double> moves = gaussians(4096);
  const Judgement judgement = judge_moved_rows(
      expectation, [&](int64_t row) { return moves[row] * (row / 64 == 17 ? 3.5 : 0.5); });
  EXPECT_LT(judgement.scores[0].grade, 1);
  EXPECT_EQ(judgement.outcome, Outcome::fail);
  EXPECT_EQ(judgement.scores[0].local->group, "head 1, rows 64 to 127");
}

TEST(LocalGrade, OneUnluckyRowCountsOnceHoweverManyHeadsAreCopies) {
  const auto outcome = [](bool copies) {
    Case given = softmax_case(DType::bf16, 64, 64, 512, 16);
    for (auto& [name, tensor] : given.inputs) {
      tensor = copies ? tensor.slice(1, 0, 1).broadcast_to(tensor.shape()) : tensor;
    }
    Expectation expectation(validate(given), 0);
    // Copies differ a little, as they do when their sums run in another order.
    const auto move = [](int64_t row) {
      return (row % 64 == 9 ? 4 : 0.5) * (1 + 1e-6 * static_cast<double>(row));
    };
    return judge_moved_rows(expectation, move).outcome;
  };
  EXPECT_EQ(outcome(/*copies=*/true), Outcome::pass);
  EXPECT_EQ(outcome(/*copies=*/false), Outcome::fail);
}

TEST(LocalGrade, RepeatedValuesExcuseNoWrongHead) {
  const Case given = softmax_case(DType::bf16, 4, 128, 512, 16);
  const Tensor& v = given.inputs.at("v");
  for (int64_t key = 8; key < 512; ++key) {
    v.select(2, key).copy_from(v.select(2, key % 8));
  }
  Expectation expectation(validate(given), 0);
  const std::vector<double> moves = gaussians(512);
  const auto move = [&](int64_t row) { return moves[row] * (row / 128 == 2 ? 3 : 0.3); };
  const Judgement judgement = judge_moved_rows(expectation, move);
  EXPECT_EQ(judgement.scores[0].over_budget, 0);
  EXPECT_EQ(judgement.outcome, Outcome::fail);
}

}  // namespace
}  // namespace attncheck
