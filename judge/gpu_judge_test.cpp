#include "judge/gpu_judge.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numeric>
#include <set>
#include <stdexcept>
#include <variant>

#include "properties/checks/execution.h"
#include "properties/comparison.h"
#include "properties/diagnosis/narrowed.h"
#include "properties/diagnosis/pictures.h"
#include "reference/gpu/service.h"
#include "reference/gpu/testing.h"
#include "selftest/faults/catalogue.h"

namespace attncheck {
namespace {

using reference::gpu::venue_on;
using testing::attention_case;
using testing::mentions;
using testing::with_grad_out;

constexpr const char* kCausal = R"({"causal": true})";

TensorMap rounded_answers(const Problem& problem) {
  Expectation expectation(problem, /*digits50_work=*/0);
  TensorMap outputs;
  for (const TensorSpec& spec : problem.output_specs) {
    outputs[spec.name] = expectation.outputs().at(spec.name).cast(spec.dtype);
  }
  return outputs;
}

void scale_by(const Tensor& view, double factor) {
  std::vector<double> values = view.values();
  std::ranges::transform(values, values.begin(), [&](double x) { return factor * x; });
  view.assign(values);
}

void expect_same_score(const OutputScore& got, const OutputScore& wanted) {
  const auto expect_close = [&](const char* what, double a, double b) {
    const bool is_close = same_value(a, b) || std::abs(a - b) <= 1e-3 * std::abs(b) + 1e-6;
    EXPECT_TRUE(is_close) << what << " of " << wanted.output << ": " << a << " for " << b;
  };
  expect_close("the worst share", got.worst_share, wanted.worst_share);
  expect_close("the largest error", got.max_error, wanted.max_error);
  expect_close("the grade", got.grade.value_or(-1), wanted.grade.value_or(-1));
  expect_close("its limit", got.grade_limit, wanted.grade_limit);
  expect_close("the bias", got.bias.value_or(-9), wanted.bias.value_or(-9));
  expect_close("the local grade", got.local ? got.local->grade / got.local->limit : -1,
               wanted.local ? wanted.local->grade / wanted.local->limit : -1);
  EXPECT_EQ(got.elements, wanted.elements);
  EXPECT_EQ(got.over_budget, wanted.over_budget);
}

// Returns it.
Judgement expect_cpu_oracles_verdict(Expectation& cpu, const TensorMap& got,
                                     const Contract& contract = Contract::fused()) {
  const Judgement wanted = judge(cpu, got, contract);
  GpuJudge gpu(cpu.problem(), venue_on(testing::oracle_device()));
  const std::optional<GpuVerdict> verdict = gpu.judge(got, contract, {});
  if (!verdict) {
    ADD_FAILURE() << gpu.describe_oracle([] { return "none"; });
    return {};
  }
  const Judgement& judgement = verdict->judgement;
  EXPECT_EQ(judgement.outcome, wanted.outcome) << judgement.reason << " | " << wanted.reason;
  EXPECT_EQ(judgement.symptom, wanted.symptom);
  EXPECT_EQ(judgement.tightest_contract, wanted.tightest_contract);
  EXPECT_EQ(judgement.not_judged, wanted.not_judged);
  for (size_t i = 0; i < wanted.scores.size(); ++i) {
    expect_same_score(judgement.scores.at(i), wanted.scores[i]);
  }
  EXPECT_EQ(verdict->shares, count_shares(cpu, got.at("out"), contract, std::nullopt));
  return judgement;
}

Judgement expect_cpu_oracles_verdict(const Problem& problem, const TensorMap& got,
                                     const Contract& contract = Contract::fused()) {
  Expectation cpu(problem, /*digits50_work=*/0);
  return expect_cpu_oracles_verdict(cpu, got, contract);
}

// Softmax's controls and planted faults, in a type that each has.
std::vector<ImplementationPtr> selftest_kernels(DType dtype) {
  std::vector<ImplementationPtr> kernels = control_kernels();
  for (const FaultyKernel& fault : faulty_kernels()) {
    if (std::ranges::count(fault.dtypes, dtype) > 0) {
      kernels.push_back(fault.implementation);
    }
  }
  std::erase_if(kernels, [&](const ImplementationPtr& kernel) {
    const Precision precision = kernel->traits().contract.for_storage(dtype);
    return !contains(kernel->traits().variants, "softmax") || precision.quantization.any() ||
           std::ranges::any_of(precision.formats, &Format::flushes);
  });
  return kernels;
}

TEST(GpuOracleVerdicts, AreTheCpuOraclesOnControlsAndPlantedFaults) {
  Case given = attention_case(DType::bf16, {1, 4, 2, 11, 35, 8, 8},
                              R"({"causal": true, "align": "bottom_right", "window_left": 20,
                                  "softcap": 5})");
  given.inputs["sinks"] = testing::noise(DType::f32, {4}, 5);
  given.inputs["bias"] = testing::noise(DType::bf16, {4, 11, 35}, 6);
  for (const Case& one : {given, with_grad_out(given)}) {
    Expectation cpu(validate(one), /*digits50_work=*/0);
    std::map<Outcome, int> outcomes;
    // Most faults do not act on this case.
    std::set<std::vector<double>> seen;
    for (const ImplementationPtr& kernel : selftest_kernels(DType::bf16)) {
      const Execution run = execute(*kernel, cpu.problem());
      std::vector<double> all;
      for (const auto& [name, tensor] : run.done() ? run.outputs : TensorMap()) {
        std::ranges::replace_copy_if(
            tensor.values(), std::back_inserter(all), [](double x) { return std::isnan(x); }, 0.0);
      }
      if (run.done() && seen.insert(all).second) {
        SCOPED_TRACE(kernel->name());
        ++outcomes[expect_cpu_oracles_verdict(cpu, run.outputs, kernel->traits().contract).outcome];
      }
    }
    EXPECT_GE(outcomes[Outcome::pass], 3);
    EXPECT_GE(outcomes[Outcome::fail], 5);
  }
}

TEST(GpuOracleVerdicts, FindAScaleAFactorAndADeltaInsideTheBudgets) {
  Case given = attention_case(DType::bf16, {1, 2, 2, 96, 96, 32, 32}, kCausal);
  scale_by(given.inputs["q"], 6);
  // A softcap lets the errors lean, so that only the fit can see the scale.
  Case capped = given;
  capped.params = given.params.with_real("softcap", 100);
  Case other_scale = capped;
  other_scale.params = capped.params.with_real("scale", 1.02 / std::sqrt(32));
  TensorMap got = {{"out", rounded_answers(validate(other_scale)).at("out")}};
  EXPECT_TRUE(
      mentions(expect_cpu_oracles_verdict(validate(capped), got).reason, "follows a scale"));

  const Problem plain = validate(attention_case(DType::bf16, {1, 2, 2, 96, 96, 32, 32}));
  got = rounded_answers(plain);
  scale_by(got["out"].select(3, 5), 1.018);
  EXPECT_TRUE(mentions(expect_cpu_oracles_verdict(plain, got).reason, "channel 5 is"));

  // With a factor f on δ, grad.q moves by (1 − f)·scale·δ·(the mean key).
  const Problem backward = validate(with_grad_out(given));
  Case on_keys = given;
  on_keys.inputs["v"] = given.inputs["k"];
  const std::vector<double> mean_keys = rounded_answers(validate(on_keys)).at("out").values();
  got = rounded_answers(backward);
  const std::vector<double> out = got["out"].values();
  const std::vector<double> grad_out = backward.input(kGradOut).values();
  std::vector<double> grad_q = got["grad.q"].values();
  for (size_t i = 0; i < grad_q.size(); ++i) {
    const double* row = &out[i / 32 * 32];
    const double delta = std::inner_product(row, row + 32, &grad_out[i / 32 * 32], 0.0);
    grad_q[i] -= 0.03 * backward.params.real("scale") * delta * mean_keys[i];
  }
  got["grad.q"].assign(grad_q);
  EXPECT_TRUE(mentions(expect_cpu_oracles_verdict(backward, got).reason, "follows a Δ"));
}

TEST(GpuOracleVerdicts, FailTheImpossibleWhereBudgetsSayNothing) {
  Case given = attention_case(DType::f16, {2, 2, 1, 5, 9});
  scale_by(given.inputs["q"], 2e4);
  scale_by(given.inputs["k"], 100);
  const Problem problem = validate(given);
  const Contract eager = Contract::parse("eager");
  const TensorMap got = {{"out", rounded_answers(problem).at("out")}};
  EXPECT_NE(expect_cpu_oracles_verdict(problem, got, eager).outcome, Outcome::fail);
  got.at("out").set({1, 1, 3, 2}, 1.9);
  EXPECT_TRUE(mentions(expect_cpu_oracles_verdict(problem, got, eager).reason,
                       "out[1,1,3,2] is 1.90039062, which no rounding can give"));
}

TEST(GpuOracleVerdicts, KnowRepeatedQueriesAndHeads) {
  Case given = attention_case(DType::f16, {1, 1, 1, 2, 40});
  for (auto& [name, tensor] : given.inputs) {
    const Tensor rows = name == "q" ? concatenate(std::vector(20, tensor), 2) : tensor;
    tensor = concatenate(std::vector(3, rows), 1);
  }
  const Problem problem = validate(given);
  const TensorMap got = rounded_answers(problem);
  expect_cpu_oracles_verdict(problem, got);
  scale_by(got.at("out"), 1.003);
  EXPECT_NE(expect_cpu_oracles_verdict(problem, got, Contract::strict()).outcome, Outcome::pass);
}

class WatchedDevice : public testing::RelayDevice {
 public:
  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    downloaded += bytes;
    RelayDevice::download(to, from, bytes);
  }

  int64_t downloaded = 0;
};

// Moves a tensor to the device, with its sequence before its heads. The host must not read the
// rest.
Tensor left_on_device(const Tensor& tensor, Venue& venue) {
  const Tensor packed = tensor.swap_axes(1, 2).contiguous();
  const std::shared_ptr<std::byte> memory = venue.device->allocate(packed.byte_count());
  venue.device->upload(memory.get(), packed.data(), packed.byte_count());
  const Tensor there(packed.dtype(), packed.shape(), packed.strides(), memory.get(), memory);
  return venue.mirrors.stand_in_for(there).swap_axes(1, 2);
}

TEST(GpuOracleVerdicts, LeaveTheTensorsOnTheDeviceUnlessTheyFail) {
  const Case given = attention_case(DType::bf16, {12, 2, 2, 64, 8, 128, 128});
  const Tensor right = rounded_answers(validate(given)).at("out");
  const Tensor wrong = right.clone();
  wrong.set({7, 1, 30, 3}, 9);
  for (const Tensor* out : {&right, &wrong}) {
    const auto device = std::make_shared<WatchedDevice>();
    Venue venue = venue_on(device);
    Case there = given;
    for (auto& [name, tensor] : there.inputs) {
      tensor = left_on_device(tensor, venue);
    }
    const SavedResult saved{"out", {{"out", left_on_device(*out, venue)}}, Contract::strict()};
    const Comparison comparison = compare(validate(there), {}, {saved}, {}, venue);
    EXPECT_EQ(comparison.oracle, venue.oracle_name());
    const ComparedResult& result = comparison.results.at(0);
    if (out == &right) {
      EXPECT_EQ(result.judgement.outcome, Outcome::pass);
      EXPECT_LT(device->downloaded, right.size() * sizeof(double));
    } else {
      const SavedResult on_host{"out", {{"out", wrong}}, Contract::strict()};
      EXPECT_EQ(result.diagnosis, compare(validate(given), {}, {on_host}).results.at(0).diagnosis);
      EXPECT_EQ(result.judgement.scores[0].worst_index, (Shape{7, 1, 30, 3}));
    }
  }
}

TEST(GpuOracleVerdicts, MeasureTheDistancesBetweenResults) {
  const Problem problem = validate(attention_case(DType::f16, {1, 2, 1, 40, 40}, kCausal));
  const TensorMap other = rounded_answers(problem);
  scale_by(other.at("out"), 1.001);
  const std::vector<SavedResult> saved = {{"a", rounded_answers(problem), Contract::strict()},
                                          {"b", other, Contract::parse("eager")}};
  const Distance wanted = compare(problem, {}, saved).distances.at(0);
  const Distance got =
      compare(problem, {}, saved, {}, venue_on(testing::oracle_device())).distances.at(0);
  EXPECT_GT(wanted.share, 0);
  EXPECT_NEAR(got.share, wanted.share, 1e-6);
  EXPECT_EQ(got.max_difference, wanted.max_difference);
}

// Changes the arguments of one kind of kernel, or throws in its place.
template <class Arguments>
class SabotagedDevice : public testing::RelayDevice {
 public:
  explicit SabotagedDevice(std::function<void(Arguments&)> change) : change_(std::move(change)) {}

  void launch(const reference::gpu::Operation& operation) override {
    reference::gpu::Operation changed = operation;
    if (auto* arguments = std::get_if<Arguments>(&changed)) {
      change_(*arguments);
    }
    RelayDevice::launch(changed);
  }

 private:
  std::function<void(Arguments&)> change_;
};

template <class Arguments>
Venue sabotaged(std::function<void(Arguments&)> change) {
  return venue_on(std::make_shared<SabotagedDevice<Arguments>>(std::move(change)));
}

TEST(GpuOracleSetbacks, NeverBecomeAVerdict) {
  namespace gpu = reference::gpu;
  const std::vector<std::pair<std::string, Venue>> broken = {
      {"out of memory",
       sabotaged<gpu::Weigh>([](auto& /*weigh*/) { throw std::runtime_error("out of memory"); })},
      {"CPU oracle on out", sabotaged<gpu::Pack>([](auto& pack) { pack.factor *= 1.0001; })},
      {"the budget of out",
       sabotaged<gpu::Weigh>([](auto& weigh) { weigh.model.scores.per_size *= 2; })},
      {"the budget of grad.q",
       sabotaged<gpu::Differentiate>([](auto& job) { job.model.operand *= 2; })},
      // The samples have one tile of queries, so only the identities can see this.
      {"Σ k·grad.k", sabotaged<gpu::Multiply<double>>([](auto& product) {
         if (product.over == gpu::SumOver::queries) {
           product.pass.rows = std::min<int64_t>(product.pass.rows, gpu::kTile);
         }
       })},
      {"its score of out",
       sabotaged<gpu::TallyRows>([](auto& job) { job.judged.got.axes.strides[3] = 0; })}};
  const Problem problem =
      validate(with_grad_out(attention_case(DType::bf16, {1, 1, 1, 140, 20, 8, 8})));
  const SavedResult right{"right", rounded_answers(problem), Contract::fused()};
  for (const auto& [cause, venue] : broken) {
    const Comparison comparison = compare(problem, {}, {right}, {}, venue);
    EXPECT_EQ(comparison.results.at(0).judgement.outcome, Outcome::pass) << cause;
    EXPECT_TRUE(mentions(comparison.oracle, "; not on the GPU: the GPU oracle failed: "));
    EXPECT_TRUE(mentions(comparison.oracle, cause));
  }

  gpu::Service service(broken[1].second);
  Expectation expectation(problem, /*digits50_work=*/0);
  expectation.delegate_to(service.delegate());
  EXPECT_EQ(judge(expectation, right.outputs, right.contract).outcome, Outcome::pass);
  EXPECT_EQ(expectation.oracle(), "tiled f64");
  EXPECT_TRUE(mentions(service.setback().value_or(""), "disagrees"));
}

TEST(GpuOracleSetbacks, EndTheRunIfTheySpoilTheGpu) {
  struct SpoiltDevice : testing::RelayDevice {
    void launch(const reference::gpu::Operation& /*operation*/) override {
      is_spoilt = true;
      throw std::runtime_error("an illegal memory access");
    }
    bool is_usable() override { return !is_spoilt; }

    bool is_spoilt = false;
  };
  const Problem problem = validate(attention_case(DType::bf16, {}));
  const SavedResult right{"right", rounded_answers(problem), Contract::fused()};
  const Venue venue = venue_on(std::make_shared<SpoiltDevice>());
  EXPECT_THROW(compare(problem, {}, {right}, {}, venue), std::runtime_error);
  EXPECT_TRUE(mentions(compare(problem, {}, {right}, {}, venue).oracle, "an earlier error"));

  Venue occupied = venue_on(std::make_shared<SpoiltDevice>());
  occupied.reserve = []() -> std::unique_lock<std::mutex> {
    throw reference::gpu::NotCovered("a kernel hangs there");
  };
  EXPECT_TRUE(mentions(compare(problem, {}, {right}, {}, occupied).oracle, "a kernel hangs there"));
}

TEST(GpuOracleSetbacks, LeaveWhatIsNotCoveredToTheCpu) {
  const auto expect_left = [](const Case& given, const char* contract, const std::string& cause) {
    const Problem problem = validate(given);
    const SavedResult right{"right", rounded_answers(problem), Contract::parse(contract)};
    const Comparison comparison =
        compare(problem, {}, {right}, {}, venue_on(testing::oracle_device()));
    EXPECT_NE(comparison.results.at(0).judgement.outcome, Outcome::fail) << cause;
    EXPECT_TRUE(mentions(comparison.oracle, "; not on the GPU: it does not cover " + cause));
  };
  const auto small = [](DType dtype, const char* params = "{}") {
    return attention_case(dtype, {1, 1, 1, 3, 3, 4, 4}, params);
  };
  expect_left(small(DType::f64), "strict", "f64");
  expect_left(small(DType::f16), "flush-f16", "flush-f16");
  expect_left(small(DType::bf16), "fp8", "kernels that quantize");
  expect_left(small(DType::f32, R"({"weight": "sigmoid"})"), "fused", "sigmoid");
  expect_left(small(DType::f32, R"({"score_mod": "score * 2"})"), "fused", "score_mod");
  for (const char* input : {"q", "k", "v", "bias", "sinks", kGradOut}) {
    Case given = with_grad_out(small(DType::f32));
    given.inputs["bias"] = Tensor::zeros(DType::f32, {3, 3});
    given.inputs["sinks"] = Tensor::zeros(DType::f32, {1});
    given.inputs[input].set(Shape(given.inputs[input].rank()), NAN);
    expect_left(given, "fused", "NaN");
  }
}

TEST(GpuOracleDiagnosis, OfABigCaseIsMadeOnTheHeadsConcerned) {
  const auto zeros = [](int64_t heads) { return Tensor::zeros(DType::bf16, {1, heads, 4096, 64}); };
  Case given{"softmax", {}, {{"q", zeros(8)}, {"k", zeros(4)}, {"v", zeros(4)}}};
  const Witness forward{validate(given), {{"out", zeros(8)}}, {}, {.heads = Range{2, 8}}};
  const Witness of_head = narrow_to_head(forward, 3).value().witness;
  EXPECT_EQ(of_head.part.describe(), "heads 5..5");
  EXPECT_EQ(of_head.expectation->problem().dim("Hq"), 1);
  EXPECT_FALSE(narrow_to_head(of_head, 0));

  given.inputs[kGradOut] = zeros(8);
  const Problem problem = validate(given);
  const Narrowed group = narrow_to_head({problem, problem.allocate_outputs()}, 5).value();
  EXPECT_TRUE(mentions(group.note, "key head 2 and its query heads 4..5"));
  require_result_fits(group.witness.problem, group.witness.outputs);
  EXPECT_EQ(group.witness.outputs.at("grad.k").dim(1), 1);
}

}  // namespace
}  // namespace attncheck
