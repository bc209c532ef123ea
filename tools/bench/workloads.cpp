#include "tools/bench/workloads.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace attncheck {
namespace {

class CaseBuilder {
 public:
  CaseBuilder(std::string variant, std::string_view params, DType dtype = DType::f32)
      : case_{.variant = std::move(variant), .params = Params::parse(params)}, dtype_(dtype) {}

  void gaussian(const std::string& name, const Shape& shape, double deviation = 1,
                double mean = 0) {
    std::normal_distribution<double> normal(mean, deviation);
    fill(name, dtype_, shape, [&] { return normal(random_); });
  }

  void weight(const std::string& name, const Shape& shape) {
    gaussian(name, shape, 1 / std::sqrt(shape.back()));
  }

  void flags(const std::string& name, const Shape& shape, double share) {
    std::bernoulli_distribution coin(share);
    fill(name, DType::boolean, shape, [&] { return coin(random_) ? 1 : 0; });
  }

  // 0, 1, 2 and so on, in a random order.
  void shuffled(const std::string& name, const Shape& shape) {
    std::vector<double> values(element_count(shape));
    std::iota(values.begin(), values.end(), 0);
    std::ranges::shuffle(values, random_);
    case_.inputs[name] = Tensor::from_values(DType::i32, shape, values);
  }

  void lengths(const std::string& name, const std::vector<double>& values) {
    case_.inputs[name] = Tensor::from_values(DType::i32, {std::ssize(values)}, values);
  }

  const Case& built() const { return case_; }

 private:
  void fill(const std::string& name, DType dtype, const Shape& shape,
            const std::function<double()>& draw) {
    std::vector<double> values(element_count(shape));
    for (double& value : values) {
      value = draw();
    }
    case_.inputs[name] = Tensor::from_values(dtype, shape, values);
  }

  Case case_;
  DType dtype_;
  std::mt19937_64 random_;
};

Workload core(std::string name, const std::string& variant, const char* params, DType dtype,
              const Shape& queries, const Shape& keys) {
  return {std::move(name), variant, [=] {
            CaseBuilder builder(variant, params, dtype);
            builder.gaussian("q", queries);
            builder.gaussian("k", keys);
            builder.gaussian("v", keys);
            return builder.built();
          }};
}

Workload causal(std::string name, const std::string& variant, DType dtype, const Shape& shape) {
  return core(std::move(name), variant, R"({"causal": true})", dtype, shape, shape);
}

// Keys of about unit length, and gates as a trained model has them.
Case gated_delta_core() {
  const Shape tokens = {1, 8, 4096};
  const Shape shape = {1, 8, 4096, 64};
  CaseBuilder builder("gated_delta", "{}");
  builder.gaussian("q", shape);
  builder.weight("k", shape);
  builder.gaussian("v", shape);
  builder.gaussian("log_decay", tokens, 0.01, -0.05);
  builder.gaussian("beta", tokens, 0.1, 0.5);
  return builder.built();
}

Case softmax_with_gradients() {
  CaseBuilder builder("softmax", R"({"causal": true})");
  for (const char* name : {"q", "k", "v", "grad_out"}) {
    builder.gaussian(name, {1, 8, 2048, 64});
  }
  return builder.built();
}

constexpr int64_t kDecodeKeys = 16384;

// The work of softmax-decode, with the keys in shuffled pages.
Case paged_decode() {
  constexpr int64_t kPageSize = 16;
  constexpr int64_t kPages = kDecodeKeys / kPageSize;
  CaseBuilder builder("softmax", "{}");
  builder.gaussian("q", {1, 32, 1, 128});
  builder.gaussian("k", {kPages, 8, kPageSize, 128});
  builder.gaussian("v", {kPages, 8, kPageSize, 128});
  builder.shuffled("block_table", {1, kPages});
  builder.lengths("kv_len", {kDecodeKeys});
  return builder.built();
}

constexpr int64_t kLayerLength = 2048;
constexpr int64_t kLayerChannels = 512;

Case fractal_layer() {
  CaseBuilder builder("fractal", R"({"heads": 8})");
  builder.gaussian("x", {1, kLayerLength, kLayerChannels});
  builder.weight("w_qkv", {3, kLayerChannels, kLayerChannels});
  builder.weight("b_qkv", {3, kLayerChannels});
  builder.weight("w_out", {kLayerChannels, kLayerChannels});
  builder.weight("b_out", {kLayerChannels});
  builder.gaussian("level_logits", {3});
  return builder.built();
}

Case hybrid_layer() {
  constexpr int64_t kHeads = 8;
  CaseBuilder builder("hybrid", "{}");
  builder.gaussian("x", {1, kLayerLength, kLayerChannels});
  for (const char* name : {"q", "k", "v", "o"}) {
    builder.weight(fmt::format("{}_proj.weight", name), {kLayerChannels, kLayerChannels});
  }
  builder.weight("alpha_router.0.weight", {kHeads, kLayerChannels});
  builder.weight("alpha_router.0.bias", {kHeads});
  return builder.built();
}

Case axial_block(bool per_line) {
  constexpr int64_t kSide = 32;
  constexpr int64_t kRank = 3;
  constexpr int64_t kChannels = 64;
  constexpr int64_t kLayers = 3;
  CaseBuilder builder("axial",
                      fmt::format(R"({{"layers": {}, "per_line": {}}})", kLayers, per_line));
  builder.gaussian("x", {1, kSide, kSide, kSide, kChannels});
  builder.flags("valid", {kSide, kSide, kSide}, 0.7);
  for (int64_t index = 0; index < kLayers * kRank; ++index) {
    builder.weight(fmt::format("q.{}.weight", index), {kChannels, kChannels});
    builder.weight(fmt::format("k.{}.weight", index), {kChannels, kChannels});
    builder.gaussian(fmt::format("bias.{}", index), {kSide, kSide});
  }
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    builder.weight(fmt::format("out.{}.weight", layer), {kChannels, kChannels});
    builder.weight(fmt::format("out.{}.bias", layer), {kChannels});
    builder.gaussian(fmt::format("norms.{}.weight", layer), {kChannels}, 0.1, 1);
    builder.weight(fmt::format("norms.{}.bias", layer), {kChannels});
  }
  return builder.built();
}

}  // namespace

const std::vector<Workload>& all_workloads() {
  static const std::vector<Workload> workloads = {
      causal("softmax-f32", "softmax", DType::f32, {1, 8, 2048, 64}),
      causal("softmax-bf16", "softmax", DType::bf16, {1, 8, 2048, 64}),
      causal("softmax-long", "softmax", DType::f32, {1, 2, 8192, 128}),
      core("softmax-decode", "softmax", "{}", DType::f32, {1, 32, 1, 128},
           {1, 8, kDecodeKeys, 128}),
      {"softmax-paged-decode", "softmax", paged_decode},
      {"softmax-backward", "softmax", softmax_with_gradients},
      causal("linear", "linear", DType::f32, {1, 8, 4096, 64}),
      {"gated-delta", "gated_delta", gated_delta_core},
      {"fractal", "fractal", fractal_layer},
      {"hybrid", "hybrid", hybrid_layer},
      {"axial-per-line", "axial", [] { return axial_block(true); }},
      {"axial-pooled", "axial", [] { return axial_block(false); }},
  };
  return workloads;
}

}  // namespace attncheck
