// The kernels on shapes that the gate's small cases seldom reach: several tiles, split keys and
// wide heads. Each case runs under every schedule of the shim, and on the GPU if there is one.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "judge/judge.h"
#include "optimized/cuda/gpu.h"
#include "optimized/cuda_host/host.h"
#include "optimized/cuda_host/matrix_unit.h"

namespace attncheck::cuda::host {
namespace {

constexpr int64_t kNoLimit = INT64_MAX;
constexpr int64_t kPerMma = int64_t{16} * 8 * 16;  // multiply-adds

// Builds a case from seeded Gaussian tensors.
class Draft {
 public:
  Draft(const std::string& variant, DType dtype, std::string_view params)
      : case_{.variant = variant, .params = Params::parse(params)}, dtype_(dtype) {}

  Draft& normal(const std::string& name, const Shape& shape, double deviation = 1) {
    std::normal_distribution<double> distribution(0, deviation);
    return drawn(name, dtype_, shape, [&] { return distribution(random_); });
  }

  Draft& positive_f32(const std::string& name, const Shape& shape) {
    std::uniform_real_distribution<double> distribution(0.01, 0.5);
    return drawn(name, DType::f32, shape, [&] { return distribution(random_); });
  }

  Draft& mask(const std::string& name, const Shape& shape) {
    return drawn(name, DType::boolean, shape, [&] { return random_() % 4 != 0 ? 1.0 : 0.0; });
  }

  Draft& integers(const std::string& name, const std::vector<double>& values) {
    case_.inputs[name] = Tensor::from_values(DType::i64, {std::ssize(values)}, values);
    return *this;
  }

  // Scaled so that a projection keeps the size of its input.
  Draft& weights(const Names& names, const Shape& shape) {
    for (const std::string& name : names) {
      normal(name, shape, 1 / std::sqrt(static_cast<double>(shape.back())));
    }
    return *this;
  }

  Draft& heads(const Shape& q, int64_t kv_heads, int64_t keys, int64_t value_depth) {
    normal("q", q).normal("k", {q[0], kv_heads, keys, q[3]});
    return normal("v", {q[0], kv_heads, keys, value_depth});
  }

  Draft& grad_out() { return normal("grad_out", problem().output_spec("out").shape); }

  // Keys of about unit length, slow decays, and a state to start from.
  Draft& delta(const Shape& q, int64_t key_heads, int64_t value_depth, bool per_channel) {
    const Shape tokens = {q[0], key_heads, q[2]};
    const Shape k = {q[0], key_heads, q[2], q[3]};
    heads(q, key_heads, q[2], value_depth).normal("k", k, 1 / std::sqrt(q[3]));
    normal("log_decay", per_channel ? k : tokens, 0.02);
    return positive_f32("state_s", {q[0], key_heads, q[3], value_depth});
  }

  Problem problem() const { return validate(case_); }

 private:
  Draft& drawn(const std::string& name, DType dtype, const Shape& shape,
               const std::function<double()>& draw) {
    std::vector<double> values(element_count(shape));
    std::generate(values.begin(), values.end(), draw);
    case_.inputs[name] = Tensor::from_values(dtype, shape, values);
    return *this;
  }

  Case case_;
  DType dtype_;
  std::mt19937 random_{1};
};

TensorMap outputs_of(const ImplementationPtr& kernels, const Problem& problem) {
  TensorMap outputs = problem.allocate_outputs();
  const RunResult result = kernels->run(problem, outputs);
  EXPECT_EQ(result.status, RunResult::Status::done) << result.message;
  return outputs;
}

// cuda-host, and the GPU if there is one.
std::vector<ImplementationPtr> devices() {
  std::vector<ImplementationPtr> found = {implementation({.work_limit = kNoLimit})};
  if (!find_gpu().problem) {
    found.push_back(gpu_implementation());
  }
  return found;
}

void expect_accepted(Expectation& expectation, const TensorMap& outputs) {
  const Judgement judgement = judge(expectation, outputs, Contract::strict(),
                                    {.grading = Grading::random_inputs, .find_tightest = false});
  EXPECT_EQ(judgement.outcome, Outcome::pass) << judgement.reason;
}

void expect_right(const Draft& draft) {
  const Problem problem = draft.problem();
  SCOPED_TRACE(problem.describe_dims() + " " + problem.given.describe());
  const int64_t conflicts = matrix_counts().bank_conflicts;
  TensorMap first;
  for (const Schedule schedule : kSchedules) {
    // A limit of two blocks cuts every grid into several launches.
    const int64_t grid_limit = schedule == Schedule::in_turns ? 2 : INT32_MAX;
    const TensorMap outputs = outputs_of(implementation({schedule, kNoLimit, grid_limit}), problem);
    first = first.empty() ? outputs : first;
    for (const auto& [name, tensor] : outputs) {
      EXPECT_TRUE(same_bits(tensor, first.at(name))) << name << " depends on the schedule";
    }
  }
  EXPECT_EQ(matrix_counts().bank_conflicts, conflicts);
  Expectation expectation(problem, reference::kDigits50WorkInVerdict);
  expect_accepted(expectation, first);
  if (!find_gpu().problem) {
    SCOPED_TRACE("on the GPU");
    expect_accepted(expectation, outputs_of(gpu_implementation(), problem));
  }
}

int64_t mma_count(const Draft& draft) {
  const int64_t before = matrix_counts().mma;
  outputs_of(implementation(), draft.problem());
  return matrix_counts().mma - before;
}

// Spoils `name` at one token. The rows of `out` from `first_seeing` on must turn NaN, and the
// earlier ones keep their bits.
void expect_nan_confined(const Draft& draft, const std::string& name, int64_t token,
                         int64_t first_seeing) {
  const Problem clean = draft.problem();
  SCOPED_TRACE(name + ", " + clean.describe_dims());
  Problem spoiled = clean;
  spoiled.inputs[name] = clean.input(name).clone();
  spoiled.inputs[name].select(2, token).fill(NAN);
  for (const ImplementationPtr& kernels : devices()) {
    const Tensor before = outputs_of(kernels, clean).at("out");
    const Tensor after = outputs_of(kernels, spoiled).at("out");
    EXPECT_TRUE(same_bits(before.slice(2, 0, first_seeing), after.slice(2, 0, first_seeing)));
    const std::vector<double> seeing = after.slice(2, first_seeing, after.dim(2)).values();
    EXPECT_TRUE(std::all_of(seeing.begin(), seeing.end(), [](double x) { return std::isnan(x); }));
  }
}

class CudaKernels : public testing::TestWithParam<DType> {
 protected:
  static Draft draft(const std::string& variant, std::string_view params = "{}") {
    return {variant, GetParam(), params};
  }
};

INSTANTIATE_TEST_SUITE_P(Types, CudaKernels, testing::Values(DType::f32, DType::f16, DType::bf16),
                         [](const auto& test) { return name_of(test.param); });

constexpr std::string_view kCausal = R"({"causal": true, "align": "bottom_right"})";

TEST_P(CudaKernels, SoftmaxOverSeveralTiles) {
  expect_right(draft("softmax", kCausal).heads({1, 1, 200, 128}, 1, 270, 128));
  expect_right(draft("softmax", kCausal).heads({1, 3, 50, 64}, 1, 40, 64));
  expect_right(draft("softmax", R"({"window_left": 70, "window_right": 9, "align": "top_left"})")
                   .heads({2, 2, 70, 64}, 1, 150, 64)
                   .integers("kv_len", {150, 33})
                   .positive_f32("sinks", {2}));
  expect_right(draft("softmax", R"({"scale": -0.1})").heads({1, 1, 70, 64}, 1, 70, 64));
  expect_right(draft("softmax").heads({1, 1, 70, 5}, 1, 0, 3));
  expect_right(draft("softmax").heads({1, 1, 70, 64}, 1, 0, 64));
}

TEST_P(CudaKernels, SoftmaxWithEveryOption) {
  constexpr std::string_view kParams =
      R"({"softcap": 3, "window_left": 100, "align": "bottom_right", "lse_base": "2"})";
  const std::pair<int64_t, int64_t> depths[] = {{24, 40}, {80, 128}, {256, 256},
                                                {136, 8}, {70, 130}, {264, 8}};
  for (const auto& [depth, value_depth] : depths) {
    expect_right(draft("softmax", kParams)
                     .heads({1, 2, 35, depth}, 1, 133, value_depth)
                     .mask("mask", {35, 133})
                     .normal("bias", {2, 1, 133})
                     .positive_f32("alibi_slopes", {2})
                     .positive_f32("sinks", {2}));
  }
}

TEST_P(CudaKernels, SoftmaxWithSplitKeys) {
  expect_right(draft("softmax", kCausal).heads({1, 4, 2, 128}, 1, 1100, 128));
  // The window and the lengths leave whole splits, and a whole item, without a key.
  expect_right(draft("softmax", R"({"window_left": 600, "align": "bottom_right"})")
                   .heads({3, 2, 1, 16}, 2, 1700, 8)
                   .integers("kv_len", {1700, 0, 600})
                   .positive_f32("sinks", {2}));
}

TEST_P(CudaKernels, SoftmaxGradientsOverSeveralTiles) {
  expect_right(draft("softmax", kCausal).heads({1, 2, 100, 128}, 1, 140, 128).grad_out());
  expect_right(draft("softmax", kCausal).heads({1, 3, 90, 64}, 1, 70, 64).grad_out());
  expect_right(draft("softmax", R"({"window_left": 70, "window_right": 9, "align": "top_left"})")
                   .heads({3, 2, 135, 16}, 2, 150, 8)
                   .integers("kv_len", {150, 0, 97})
                   .grad_out());
  expect_right(
      draft("softmax", R"({"scale": -0.1})").heads({1, 1, 40, 256}, 1, 70, 256).grad_out());
  expect_right(draft("softmax").heads({1, 1, 70, 64}, 1, 0, 64).grad_out());
  expect_right(draft("softmax").heads({1, 1, 0, 64}, 1, 70, 64).grad_out());
}

TEST_P(CudaKernels, SoftmaxGradientsWithEveryOption) {
  constexpr std::string_view kParams =
      R"({"softcap": 3, "window_left": 50, "align": "bottom_right", "lse_base": "2"})";
  for (const auto& [depth, value_depth] : {std::pair{24, 40}, {80, 8}, {8, 136}, {5, 3}}) {
    expect_right(draft("softmax", kParams)
                     .heads({1, 2, 35, depth}, 1, 70, value_depth)
                     .mask("mask", {35, 70})
                     .normal("bias", {2, 1, 70})
                     .positive_f32("alibi_slopes", {2})
                     .positive_f32("sinks", {2})
                     .grad_out());
  }
}

// The counts are exact, so no product went elsewhere.
TEST_P(CudaKernels, SoftmaxGradientsTakeSevenProductsOnTensorCores) {
  const auto in_backward_pass = [](int64_t depth) {
    Draft attention = draft("softmax").heads({1, 1, 64, depth}, 1, 64, depth);
    const int64_t forward = mma_count(attention);
    return mma_count(attention.grad_out()) - forward;
  };
  const int64_t per_channel = GetParam() == DType::f32 ? 0 : int64_t{64} * 64 / kPerMma;
  EXPECT_EQ(in_backward_pass(64), 7 * per_channel * 64);
  EXPECT_EQ(in_backward_pass(128), 7 * per_channel * 128);
  // Two warps each form the four products that give scores and their gradients.
  EXPECT_EQ(in_backward_pass(256), 11 * per_channel * 256);
  EXPECT_EQ(in_backward_pass(60), 0);
}

TEST_P(CudaKernels, LinearOverSeveralChunks) {
  expect_right(draft("linear", R"({"offset": 0.3, "scale": 0.5})")
                   .heads({1, 2, 150, 72}, 2, 150, 80)
                   .positive_f32("state_s", {1, 2, 72, 80})
                   .positive_f32("state_z", {1, 2, 72}));
  expect_right(
      draft("linear", R"({"causal": false, "feature_map": "identity", "normalize": "none"})")
          .heads({2, 1, 70, 67}, 1, 70, 65));
}

TEST_P(CudaKernels, GatedDeltaOverSeveralChunksAndTiles) {
  for (const Shape& gates : {Shape{1, 1, 70}, Shape{1, 1, 70, 67}}) {
    Draft delta = draft("gated_delta").heads({1, 2, 70, 67}, 1, 70, 65);
    delta.normal("k", {1, 1, 70, 67}, 0.12).normal("log_decay", gates, 0.02);
    expect_right(delta.positive_f32("beta", {1, 1, 70}).positive_f32("state_s", {1, 1, 67, 65}));
  }
  expect_right(
      draft("gated_delta").heads({1, 2, 140, 5}, 2, 140, 3).integers("cu_seqlens", {0, 7, 7, 140}));
}

TEST_P(CudaKernels, GatedDeltaWithHeadsForTensorCores) {
  for (const bool per_channel : {false, true}) {
    for (const auto& [q, value_depth] :
         {std::pair{Shape{1, 2, 75, 72}, 72}, {{2, 1, 97, 8}, 24}, {{1, 1, 35, 136}, 8}}) {
      Draft delta = draft("gated_delta").delta(q, 1, value_depth, per_channel);
      expect_right(delta);
      expect_right(delta.positive_f32("beta", {q[0], 1, q[2]}));
    }
  }
  expect_right(draft("gated_delta").delta({1, 1, 0, 8}, 1, 8, false));
  expect_right(
      draft("gated_delta").delta({1, 1, 1, 8}, 1, 8, false).normal("state_s", {1, 1, 8, 8}));
}

TEST_P(CudaKernels, GatedDeltaTakesItsProductsOnTensorCores) {
  constexpr int64_t kTokens = 32;
  constexpr int64_t kHead = 128;
  const int64_t with_state = GetParam() == DType::f32 ? 0 : kTokens * kHead * kHead / kPerMma;
  const int64_t within_chunk = with_state * kTokens / kHead;
  Draft delta = draft("gated_delta").delta({1, 1, kTokens, kHead}, 1, kHead, false);
  // Q·S and the parts of Kᵀ·V; Q·Kᵀ and its product with V.
  const int64_t parts = GetParam() == DType::f16 ? 5 : 3;
  EXPECT_EQ(mma_count(delta), (1 + parts) * with_state + 2 * within_chunk);
  // Q·S, K·S and Kᵀ·U; Q·Kᵀ and its product with U, K·Kᵀ, and the two parts of the inverse.
  EXPECT_EQ(mma_count(delta.positive_f32("beta", {1, 1, kTokens})),
            3 * with_state + 5 * within_chunk);
  EXPECT_EQ(mma_count(draft("gated_delta").delta({1, 1, kTokens, 12}, 1, 16, false)), 0);
}

TEST_P(CudaKernels, NanReachesOnlyTheRowsThatSeeIt) {
  for (const std::string name : {"k", "v"}) {
    expect_nan_confined(draft("softmax", kCausal).heads({1, 1, 140, 64}, 1, 140, 64), name, 77, 77);
    expect_nan_confined(draft("softmax", kCausal).heads({1, 2, 20, 24}, 1, 90, 40), name, 85, 15);
    expect_nan_confined(draft("softmax", kCausal).heads({1, 1, 4, 8}, 1, 1100, 8), name, 1098, 2);
    expect_nan_confined(draft("linear").heads({1, 1, 140, 16}, 1, 140, 72), name, 77, 77);
    Draft delta = draft("gated_delta").delta({1, 1, 70, 16}, 1, 24, false);
    expect_nan_confined(delta, name, 43, 43);
    expect_nan_confined(delta.positive_f32("beta", {1, 1, 70}), name, 43, 43);
  }
}

TEST_P(CudaKernels, ProjectionsAndNorms) {
  expect_right(draft("swiglu")
                   .normal("x", {70, 72})
                   .weights({"gate_proj.weight", "up_proj.weight"}, {131, 72})
                   .weights({"down_proj.weight"}, {72, 131}));
  expect_right(draft("rmsnorm").normal("x", {7, 1030}).normal("weight", {1030}));
  expect_right(draft("fractal", R"({"heads": 2})")
                   .normal("x", {1, 70, 72})
                   .weights({"w_qkv"}, {3, 72, 72})
                   .weights({"b_qkv"}, {3, 72})
                   .weights({"w_out"}, {72, 72})
                   .weights({"b_out"}, {72})
                   .normal("level_logits", {2}));
}

TEST_P(CudaKernels, HybridWithAPast) {
  Draft hybrid = draft("hybrid");
  hybrid.normal("x", {1, 70, 64})
      .weights({"q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight"}, {64, 64})
      .weights({"alpha_router.0.weight"}, {1, 64})
      .normal("alpha_router.0.bias", {1})
      .normal("past_k", {1, 1, 67, 64})
      .normal("past_v", {1, 1, 67, 64});
  expect_right(hybrid);
  expect_right(hybrid.mask("mask", {70, 137}));
}

TEST_P(CudaKernels, ContractionAlongLongLines) {
  expect_right(draft("axial_contract", R"({"axis": 0})")
                   .normal("x", {1, 70, 3, 24})
                   .normal("kernel", {70, 70}));
  expect_right(draft("axial_contract", R"({"axis": 1})")
                   .normal("x", {2, 2, 67, 2, 9})
                   .positive_f32("kernel", {8, 67, 67})
                   .mask("valid", {2, 67, 2}));
}

TEST_P(CudaKernels, AxialBlockOnLongLines) {
  for (const std::string_view params :
       {R"({"layers": 1, "norm": false, "kernel_residual": true})",
        R"({"layers": 1, "norm": false, "kernel_residual": true, "per_line": false})"}) {
    Draft axial = draft("axial", params);
    axial.normal("x", {2, 2, 20, 2, 16}).normal("out.0.bias", {16});
    axial.weights({"out.0.weight"}, {16, 16});
    for (const auto& [index, length] : {std::pair{"0", 2}, {"1", 20}, {"2", 2}}) {
      const std::string i = index;
      axial.weights({"q." + i + ".weight", "k." + i + ".weight"}, {16, 16});
      axial.normal("bias." + i, {length, length}).normal("gamma." + i, {});
    }
    expect_right(axial);
    expect_right(axial.mask("valid", {2, 20, 2}));
  }
}

TEST(CudaHost, DeclinesWhatItCannotRun) {
  const auto result = [](DType dtype, int64_t length) {
    const Problem problem =
        Draft("softmax", dtype, "{}").heads({1, 1, length, 8}, 1, length, 8).problem();
    return implementation()->run(problem, problem.allocate_outputs());
  };
  EXPECT_EQ(result(DType::f32, 100).status, RunResult::Status::done);
  EXPECT_EQ(result(DType::f64, 100).status, RunResult::Status::unsupported);
  const RunResult large = result(DType::f32, 50000);
  EXPECT_EQ(large.status, RunResult::Status::unsupported);
  EXPECT_NE(large.message.find("too large"), std::string::npos);
}

TEST(Cuda, NeverFallsBackToTheCpu) {
  const ImplementationPtr gpu = gpu_implementation();
  const Problem problem = Draft("linear", DType::f32, "{}").heads({1, 1, 2, 2}, 1, 2, 2).problem();
  const RunResult result = gpu->run(problem, problem.allocate_outputs());
  EXPECT_EQ(result.message, gpu->traits().unavailable.value_or(""));
  EXPECT_EQ(result.status == RunResult::Status::done, !gpu->traits().unavailable);
  EXPECT_EQ(result.seconds > 0, !gpu->traits().unavailable);
  EXPECT_EQ(implementation()->traits().device, "cpu");
}

}  // namespace
}  // namespace attncheck::cuda::host
