// What `cuda` makes of a GPU's failures, on a device that only fails as it is told to.
#include "optimized/cuda/one_context.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "optimized/cuda/adapter.h"
#include "optimized/cuda/device_fault.h"

namespace attncheck::cuda {
namespace {

using Status = RunResult::Status;
using Step = std::function<void()>;

constexpr int kInvalidValue = 1;
constexpr int kIllegalAddress = 700;

class ScriptedDevice final : public Device {
 public:
  explicit ScriptedDevice(Step on_launch) : on_launch_(std::move(on_launch)) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    return {memory, memory->data()};
  }
  void upload(std::byte* /*to*/, const std::byte* /*from*/, int64_t /*bytes*/) override {}
  void download(std::byte* /*to*/, const std::byte* /*from*/, int64_t /*bytes*/) override {}
  void launch(const Operation& /*operation*/) override { on_launch_(); }
  double timed(const Step& launches) override {
    launches();
    return 0;
  }

 private:
  Step on_launch_;
};

ImplementationPtr kernels_that(const Step& on_launch,
                               std::shared_ptr<Context> context = std::make_shared<Context>()) {
  const auto open = [=] { return std::make_unique<ScriptedDevice>(on_launch); };
  return in_one_context(implementation_on({.name = "scripted"}, open), std::move(context));
}

RunResult run_once(const ImplementationPtr& kernels) {
  const Problem problem = validate({.variant = "rmsnorm",
                                    .inputs = {{"x", Tensor::zeros(DType::f32, {1, 2, 4})},
                                               {"weight", Tensor::zeros(DType::f32, {4})}}});
  return kernels->run(problem, problem.allocate_outputs());
}

TEST(OneContext, ARefusedLaunchIsNamedAndTheNextCaseRuns) {
  int launches = 0;
  const ImplementationPtr kernels = kernels_that([&] {
    if (++launches == 1) {
      throw_cuda_error(kInvalidValue, "invalid argument", CallTo::launch);
    }
  });
  const RunResult refused = run_once(kernels);
  EXPECT_EQ(refused.status, Status::failed);
  EXPECT_EQ(refused.message, "a launch was refused: invalid argument");
  EXPECT_EQ(run_once(kernels).status, Status::done);
}

TEST(OneContext, OfCasesInFlightOnlyTheOneThatBrokeTheContextFails) {
  std::atomic<int> launches = 0;
  const auto context = std::make_shared<Context>();
  const Step sticks = [&] {
    const int number = ++launches;
    // Time for the other threads to launch, if they could.
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (number >= 3) {
      throw_cuda_error(kIllegalAddress, "illegal address", CallTo::launch);
    }
  };
  std::vector<RunResult> results(8);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (RunResult& result : results) {
      threads.emplace_back([&] { result = run_once(kernels_that(sticks, context)); });
    }
  }
  EXPECT_EQ(launches, 3);
  EXPECT_EQ(std::ranges::count(results, Status::done, &RunResult::status), 2);
  EXPECT_EQ(std::ranges::count(results, Status::unsupported, &RunResult::status), 5);
  EXPECT_EQ(std::ranges::count(results, "it broke its CUDA context: illegal address",
                               &RunResult::message),
            1);
}

TEST(OneContext, AHangFailsAndNothingIsLaunchedBehindIt) {
  const ImplementationPtr kernels =
      kernels_that([] { wait_for_device([] { return false; }, std::chrono::seconds(0)); });
  EXPECT_TRUE(run_once(kernels).message.starts_with("it hung"));
  EXPECT_EQ(run_once(kernels).status, Status::unsupported);
}

}  // namespace
}  // namespace attncheck::cuda
