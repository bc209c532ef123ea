#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>

#include "optimized/cuda_host/host.h"

namespace attncheck::cuda::host {
namespace {

// Of the largest expected value: 17 steps of f32, for sums of a few dozen terms.
constexpr double kTolerance = 1e-6;

void expect_close(const std::vector<double>& got, const std::vector<double>& expected) {
  double largest = 0;
  for (const double value : expected) {
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_TRUE(got[i] == expected[i] || std::abs(got[i] - expected[i]) <= kTolerance * largest)
        << "element " << i << " is " << got[i] << ", not " << expected[i];
  }
}

TEST(CudaHost, MatchesTheVectorsInF32) {
  int cases = 0;
  for (const auto& file : std::filesystem::directory_iterator(ATTNCHECK_TEST_DATA "/vectors")) {
    if (file.path().extension() != ".safetensors" ||
        file.path().filename().string().starts_with("grad-")) {
      continue;
    }
    const Case stored = load_case(file.path());
    if (!contains(implementation()->traits().variants, stored.variant)) {
      continue;
    }
    const Problem problem = with_types(validate(stored), {.storage = DType::f32});
    const TensorMap outputs = problem.allocate_outputs();
    const RunResult result = implementation()->run(problem, outputs);
    ASSERT_EQ(result.status, RunResult::Status::done) << file.path() << result.message;
    for (const auto& [name, expected] : stored.expected) {
      SCOPED_TRACE(file.path().filename().string() + ", " + name);
      expect_close(outputs.at(name).values(), expected.values());
    }
    ++cases;
  }
  EXPECT_GE(cases, 48);
}

}  // namespace
}  // namespace attncheck::cuda::host
