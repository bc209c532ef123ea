// The kernels on each target, at sizes that span several tiles, against `loop` in f64.
#include "optimized/simd/kernels.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <random>

#include "optimized/loop/kernels.h"
#include "optimized/simd/each_target.h"
#include "optimized/simd/tiles/pairs.h"

namespace attncheck::simd {
namespace {

class Kernels : public EachTarget {};
INSTANTIATE_TEST_SUITE_P(Simd, Kernels, machine_targets(), name_of_target);

Tensor random_tensor(DType dtype, const Shape& shape, std::mt19937& random) {
  std::normal_distribution<double> normal;
  std::vector<double> values(element_count(shape));
  for (double& value : values) {
    // A mask shows about 84% of its places.
    value = dtype == DType::boolean ? static_cast<double>(normal(random) < 1) : normal(random);
  }
  return Tensor::from_values(dtype, shape, values);
}

Problem random_problem(const char* variant, const char* params,
                       const std::map<std::string, Shape>& shapes) {
  std::mt19937 random(1);
  Case built{.variant = variant, .params = Params::parse(params)};
  for (const auto& [name, shape] : shapes) {
    const bool mask = name == "mask" || name == "valid";
    built.inputs[name] = random_tensor(mask ? DType::boolean : DType::f32, shape, random);
  }
  return validate(built);
}

Problem vector_case(const std::filesystem::path& name) {
  const auto path = std::filesystem::path(ATTNCHECK_TEST_DATA) / "vectors" / name;
  return with_types(validate(load_case(path)), {DType::f32});
}

// A vector's weights and parameters, with new inputs of the given dimensions.
Problem enlarged(const std::string& name, const std::map<std::string, int64_t>& dims) {
  const Problem small = vector_case(name + ".safetensors");
  std::mt19937 random(1);
  Case large = small.to_case();
  for (const TensorSpec& spec : small.input_specs) {
    Shape shape = spec.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = dims.contains(spec.axes[axis]) ? dims.at(spec.axes[axis]) : shape[axis];
    }
    if (shape != spec.shape) {
      large.inputs[spec.name] = random_tensor(spec.dtype, shape, random);
    }
  }
  return validate(large);
}

Problem attention(const char* variant, const char* params, const Shape& q, const Shape& k,
                  std::map<std::string, Shape> more = {}) {
  more.insert({{"q", q}, {"k", k}, {"v", k}});
  return random_problem(variant, params, more);
}

// Short keys and faint decays keep the recurrence from diverging.
Problem delta_rule(const Shape& gates) {
  const Problem problem = attention("gated_delta", "{}", {1, 4, 101, 19}, {1, 2, 101, 19},
                                    {{"log_decay", gates}, {"beta", {1, 2, 101}}});
  for (const auto& [name, factor] : {std::pair("k", 0.2), {"log_decay", -0.1}, {"beta", 0.5}}) {
    std::vector<double> values = problem.input(name).values();
    for (double& value : values) {
      value = factor * std::abs(value);
    }
    problem.input(name).assign(values);
  }
  return problem;
}

std::vector<Problem> large_problems() {
  const char* causal = R"({"causal": true, "align": "bottom_right"})";
  const char* window =
      R"({"window_left": 70, "window_right": 3, "align": "top_left", "softcap": 5})";
  return {
      attention("softmax", causal, {2, 2, 150, 16}, {2, 1, 140, 16}),
      attention("softmax", window, {1, 2, 131, 7}, {1, 2, 200, 7},
                {{"mask", {131, 200}}, {"bias", {2, 1, 200}}, {"sinks", {2}}}),
      attention("softmax", causal, {1, 4, 1, 20}, {1, 1, 4200, 20}, {{"mask", {4, 1, 4200}}}),
      attention("softmax", causal, {1, 6, 19, 4}, {1, 1, 2060, 4}, {{"sinks", {6}}}),
      attention("linear", R"({"offset": 0.5})", {2, 2, 101, 19}, {2, 2, 101, 19}),
      attention("linear", R"({"causal": false})", {1, 3, 70, 32}, {1, 3, 70, 32}),
      delta_rule({1, 2, 101}),
      delta_rule({1, 2, 101, 19}),
      random_problem("rope", R"({"position_offset": 100000})", {{"x", {2, 2, 150, 38}}}),
      random_problem("axial_contract", R"({"axis": 0})",
                     {{"x", {2, 19, 50, 3}}, {"kernel", {19, 19}}}),
      enlarged("swiglu", {{"L", 100}, {"F", 83}, {"C", 70}}),
      enlarged("fractal-3-levels", {{"L", 110}}),
      enlarged("hybrid-causal", {{"L", 110}}),
      enlarged("transformer-layer-past-mask", {{"L", 70}, {"P", 30}, {"P+L", 100}}),
      enlarged("axial-line-sparse", {{"A0", 18}, {"A1", 35}}),
      enlarged("axial-pooled-sparse", {{"A0", 18}, {"A1", 35}}),
      enlarged("axial-time-hybrid", {{"T", 35}}),
  };
}

TensorMap run(const KernelTable& table, const Problem& problem) {
  TensorMap outputs = problem.allocate_outputs();
  for (const auto& [name, output] : outputs) {
    output.fill(NAN);
  }
  table.at(problem.variant->name)(problem, outputs);
  return outputs;
}

// The judge's budgets are tested elsewhere. A wrong index or tile is far outside this share of the
// largest value, which allows 200 roundings in f32 and one in a 16-bit output.
void expect_close_to_loop(const Problem& problem) {
  SCOPED_TRACE(problem.variant->name + " " + problem.describe_dims());
  const TensorMap got = run(kernels(), problem);
  // A CPU that multiplies pairs rounds the weights. No value here is past 5.
  const bool rounds_weights =
      problem.variant->name == "softmax" && problem.storage == DType::bf16 && has_pair_products();
  const double weight_roundings = rounds_weights ? 5 * 0x1p-8 : 0;
  for (const auto& [name, exact] : run(loop::kernels(), with_types(problem, {DType::f64}))) {
    const std::vector<double> expected = exact.values();
    const std::vector<double> found = got.at(name).values();
    double largest = 0;
    for (const double value : expected) {
      largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
    }
    const double tolerance =
        weight_roundings + largest * (200 * 0x1p-24 + ulp_of(got.at(name).dtype(), 1) / 2);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_TRUE(found[i] == expected[i] || std::abs(found[i] - expected[i]) <= tolerance)
          << name << " at " << i << ": " << found[i] << " for " << expected[i];
    }
  }
}

void expect_same_bits(const TensorMap& a, const TensorMap& b) {
  for (const auto& [name, tensor] : a) {
    EXPECT_TRUE(same_bits(tensor, b.at(name))) << name;
  }
}

TEST_P(Kernels, MatchLoopOnTheVectors) {
  for (const auto& file : std::filesystem::directory_iterator(ATTNCHECK_TEST_DATA "/vectors")) {
    expect_close_to_loop(vector_case(file.path().filename()));
  }
}

TEST_P(Kernels, MatchLoopAcrossTiles) {
  for (const Problem& problem : large_problems()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      expect_close_to_loop(with_types(problem, {dtype}));
    }
  }
}

TEST_P(Kernels, GiveTheSameBitsForAnyThreadsAndStrides) {
  const int threads = omp_get_max_threads();
  for (Problem& problem : large_problems()) {
    SCOPED_TRACE(problem.variant->name + " " + problem.describe_dims());
    omp_set_num_threads(1);
    const TensorMap alone = run(kernels(), problem);
    omp_set_num_threads(3);
    for (auto& [name, tensor] : problem.inputs) {
      if (tensor.rank() > 1) {
        tensor = tensor.swap_axes(-1, -2).clone().swap_axes(-1, -2);
      }
    }
    expect_same_bits(alone, run(kernels(), problem));
  }
  omp_set_num_threads(threads);
}

TEST_P(Kernels, KeepANaNFromEarlierTokensAndShowItToLaterOnes) {
  constexpr int64_t kLength = 100;
  constexpr int64_t kToken = 75;
  const Shape shape = {1, 1, kLength, 16};
  for (const char* variant : {"softmax", "linear"}) {
    for (const char* input : {"k", "v"}) {
      SCOPED_TRACE(std::string(variant) + " " + input);
      const Problem problem = attention(variant, R"({"causal": true})", shape, shape);
      const Tensor clean = run(kernels(), problem).at("out");
      problem.input(input).set({0, 0, kToken, 3}, NAN);
      const Tensor spoiled = run(kernels(), problem).at("out");
      EXPECT_TRUE(same_bits(clean.slice(2, 0, kToken), spoiled.slice(2, 0, kToken)));
      for (int64_t token = kToken; token < kLength; ++token) {
        EXPECT_TRUE(std::isnan(spoiled.at({0, 0, token, 3}))) << token;
      }
    }
  }
}

TEST_P(Kernels, PooledSoftmaxSurvivesALeadingKeyThatALineLacks) {
  const Problem problem = enlarged("axial-pooled-sparse", {{"A0", 6}, {"A1", 7}});
  // 120 is past where exp underflows in f32. Every line that lacks the first key feels it.
  problem.input("bias.0").select(1, 0).fill(120);
  problem.input("valid").select(0, 0).select(0, 1).fill(0);
  expect_close_to_loop(problem);
}

TEST(Simd, DeclinesF64) {
  const Problem problem = with_types(vector_case("rope.safetensors"), {DType::f64});
  EXPECT_THROW(run(kernels(), problem), Unsupported);
}

}  // namespace
}  // namespace attncheck::simd
