#include <gtest/gtest.h>

#include "tools/bench/operations.h"
#include "tools/bench/timing.h"

namespace attncheck {
namespace {

Problem softmax_problem(const char* params, int64_t queries, int64_t keys) {
  return validate({.variant = "softmax",
                   .params = Params::parse(params),
                   .inputs = {{"q", Tensor::zeros(DType::f32, {2, 3, queries, 4})},
                              {"k", Tensor::zeros(DType::f32, {2, 1, keys, 4})},
                              {"v", Tensor::zeros(DType::f32, {2, 1, keys, 6})}}});
}

// Takes 1, 2, 3, ... seconds by its own clock, and fails on one of its runs.
class Slowing final : public Implementation {
 public:
  explicit Slowing(int failing_run) : Implementation({}), failing_run_(failing_run) {}

  RunResult run(const Problem& /*problem*/, const TensorMap& /*outputs*/) const override {
    if (++runs_ == failing_run_) {
      return {RunResult::Status::failed, "lost the device"};
    }
    return {.seconds = static_cast<double>(runs_)};
  }

 private:
  int failing_run_;
  mutable int runs_ = 0;
};

TEST(Bench, CountsOnlyThePairsThatPositionsShow) {
  constexpr double kPerPair = 2 * (2 * 3) * (4 + 6);
  const auto pairs = [&](const char* params, int64_t queries, int64_t keys) {
    return operation_count(softmax_problem(params, queries, keys)) / kPerPair;
  };
  EXPECT_EQ(pairs("{}", 3, 5), 15);
  EXPECT_EQ(pairs(R"({"causal": true, "align": "top_left"})", 3, 5), 1 + 2 + 3);
  EXPECT_EQ(pairs(R"({"causal": true, "align": "bottom_right"})", 5, 2), 1 + 2);
  EXPECT_EQ(pairs(R"({"window_left": 1, "window_right": 0})", 4, 4), 1 + 2 + 2 + 2);
}

TEST(Bench, CountsNoPairsAcrossPackedSequences) {
  const Tensor tokens = Tensor::zeros(DType::f32, {1, 1, 8, 1});
  const Tensor offsets = Tensor::from_values(DType::i64, {3}, {{0, 3, 8}});
  const Case packed{
      "softmax", {}, {{"q", tokens}, {"k", tokens}, {"v", tokens}, {"cu_seqlens", offsets}}};
  EXPECT_EQ(operation_count(validate(packed)), 2 * 2 * (3 * 3 + 5 * 5));
}

TEST(Bench, LeavesOutTheFirstRunAndUsesTheDevicesClock) {
  Timing timing;
  EXPECT_EQ(time_runs(Slowing(0), softmax_problem("{}", 1, 1), 4, timing).status,
            RunResult::Status::done);
  EXPECT_EQ(timing.seconds, (std::vector<double>{2, 3, 4, 5}));
  EXPECT_EQ(timing.median(), 3.5);
  EXPECT_EQ(timing.spread(), 1.5 / 3.5);
}

TEST(Bench, GivesNoTimesForAKernelThatFailsLater) {
  Timing timing;
  EXPECT_EQ(time_runs(Slowing(3), softmax_problem("{}", 1, 1), 4, timing).message,
            "lost the device");
  EXPECT_TRUE(timing.seconds.empty());
}

}  // namespace
}  // namespace attncheck
