#include "reference/copies.h"

#include <gtest/gtest.h>

#include <set>

#include "core/testing.h"
#include "reference/expectation.h"

namespace attncheck::reference {
namespace {

// Two batch items of two key heads, each with two query heads.
Case originals_of(const std::string& variant) {
  const auto noise = [](const Shape& shape, uint64_t seed) {
    return testing::noise(DType::bf16, shape, seed, 0.3);
  };
  Case given{variant,
             Params(),
             {{"q", noise({2, variant == "linear" ? 2 : 4, 5, 6}, 1)},
              {"k", noise({2, 2, 5, 6}, 2)},
              {"v", noise({2, 2, 5, 7}, 3)}}};
  if (variant == "softmax") {
    given.inputs.emplace("sinks", testing::noise(DType::f32, {4}, 4));
    given.inputs.emplace("bias", noise({2, 1, 5, 5}, 5));
  } else {
    given.inputs.emplace("state_s", testing::noise(DType::f32, {2, 2, 6, 7}, 4, 0.1));
  }
  if (variant == "linear") {
    given.params = Params::parse(R"({"causal": true, "normalize": "none"})");
  }
  return given;
}

class CopiesOf : public ::testing::TestWithParam<const char*> {};

TEST_P(CopiesOf, GiveTheAnswersThatTheFormulaGives) {
  for (const bool gradients : {false, true}) {
    Case given = originals_of(GetParam());
    if (gradients) {
      const Shape shape = validate(given).output_specs[0].shape;
      given.inputs.emplace(kGradOut, testing::noise(DType::bf16, shape, 6));
    }
    const auto copies = std::make_shared<Copies>(validate(given), 3, 5, /*seed=*/7);
    const Problem whole = validate(copies->whole_case());
    Expectation derived(whole, 0, copies);
    Expectation direct(whole, 0);
    for (const auto& [name, answer] : direct.outputs()) {
      EXPECT_TRUE(testing::matches(derived.outputs().at(name), answer, 1e-13)) << name;
    }
  }
}

TEST_P(CopiesOf, ShowAnyMixUpOfHeadsOrItems) {
  const auto copies = std::make_shared<Copies>(validate(originals_of(GetParam())), 3, 5, 7);
  Expectation derived(validate(copies->whole_case()), 0, copies);
  const Tensor& out = derived.outputs().at("out");
  std::set<std::vector<double>> heads;
  for (int64_t item = 0; item < out.dim(0); ++item) {
    for (int64_t head = 0; head < out.dim(1); ++head) {
      heads.insert(out.select(0, item).select(0, head).values());
    }
  }
  EXPECT_EQ(std::ssize(heads), out.dim(0) * out.dim(1));
}

INSTANTIATE_TEST_SUITE_P(Cores, CopiesOf, ::testing::Values("softmax", "linear", "gated_delta"));

}  // namespace
}  // namespace attncheck::reference
