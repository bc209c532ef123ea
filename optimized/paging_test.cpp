// `loop`, `simd` and the CUDA kernels on paged caches, which a pager of this file lays out.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/presentations/presentation.h"
#include "core/testing.h"
#include "judge/judge.h"
#include "optimized/builtins.h"
#include "optimized/cuda_host/host.h"

namespace attncheck {
namespace {

using testing::noise;

constexpr int64_t kHeads = 4;
constexpr int64_t kKeyHeads = 2;

Tensor indices(const Shape& shape, const std::vector<double>& values) {
  return Tensor::from_values(DType::i32, shape, values);
}

Tensor running_sum(const Shape& counts) {
  std::vector<double> sums = {0};
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(sums));
  return indices({std::ssize(sums)}, sums);
}

struct Requests {
  DType dtype;
  int64_t depth;
  const char* params;
  Shape queries;  // all equal, unless they are packed
  Shape keys;
  bool packed = false;
  bool masked = false;

  int64_t count() const { return std::ssize(keys); }
  int64_t longest() const { return std::ranges::max(keys); }

  // [Hkv,keys,D]
  Tensor rows(const std::string& name, int64_t n) const {
    return noise(dtype, {kKeyHeads, keys[n], depth}, 2 * n + (name == "k" ? 10 : 11));
  }

  Case without_cache() const {
    const int64_t tokens = packed ? std::reduce(queries.begin(), queries.end()) : queries[0];
    Case made{"softmax", Params::parse(params)};
    made.inputs["q"] = noise(dtype, {packed ? 1 : count(), kHeads, tokens, depth}, 1);
    if (packed) {
      made.inputs["cu_seqlens"] = running_sum(queries);
    }
    if (masked) {
      made.inputs["bias"] = noise(dtype, {count(), 1, tokens, longest()}, 2);
      made.inputs["bias"].select(3, 5).fill(-INFINITY);
      made.inputs["alibi_slopes"] = noise(DType::f32, {kHeads}, 3, 0.01);
    }
    return made;
  }

  Problem plain() const {
    Case made = without_cache();
    for (const char* name : {"k", "v"}) {
      std::vector<Tensor> parts;
      for (int64_t n = 0; n < count(); ++n) {
        parts.push_back(Tensor::zeros(dtype, {1, kKeyHeads, packed ? keys[n] : longest(), depth}));
        parts.back().select(0, 0).slice(1, 0, keys[n]).copy_from(rows(name, n));
      }
      made.inputs[name] = concatenate(parts, packed ? 2 : 0);
    }
    if (packed) {
      made.inputs["cu_seqlens_k"] = running_sum(keys);
    } else {
      made.inputs["kv_len"] = indices({count()}, {keys.begin(), keys.end()});
    }
    return validate(made);
  }
};

struct Memory {
  int64_t slots;
  bool csr = false;
  std::vector<int> order = {0, 1, 2, 3};  // of the pool's axes in memory; its own inverse
};

// Unused slots hold NaN, and unused entries ids far outside the pool.
Problem paged(const Requests& requests, const Memory& memory) {
  const int64_t slots = memory.slots;
  const int64_t count = requests.count();
  const int64_t width = requests.longest() / slots + 2;
  std::vector<double> table(count * width);
  std::iota(table.begin(), table.end(), 0);
  std::shuffle(table.begin(), table.end(), std::mt19937(slots));
  Case made = requests.without_cache();
  for (const char* name : {"k", "v"}) {
    const Shape shape = {count * width, kKeyHeads, slots, requests.depth};
    const Tensor pool =
        Tensor::zeros(requests.dtype, shape).permute(memory.order).clone().permute(memory.order);
    pool.fill(NAN);
    for (int64_t n = 0; n < count; ++n) {
      const Tensor rows = requests.rows(name, n);
      for (int64_t first = 0; first < rows.dim(1); first += slots) {
        const int64_t end = std::min(first + slots, rows.dim(1));
        const auto page = static_cast<int64_t>(table[n * width + first / slots]);
        pool.select(0, page).slice(1, 0, end - first).copy_from(rows.slice(1, first, end));
      }
    }
    made.inputs[name] = pool;
  }
  Shape used;
  std::vector<double> listed;
  std::vector<double> last;
  for (int64_t n = 0; n < count; ++n) {
    used.push_back((requests.keys[n] + slots - 1) / slots);
    last.push_back(used[n] == 0 ? 0 : requests.keys[n] - (used[n] - 1) * slots);
    const auto row = table.begin() + n * width;
    listed.insert(listed.end(), row, row + used[n]);
    std::fill(row + used[n], row + width, n % 2 == 0 ? INT32_MAX : -1);
  }
  if (memory.csr) {
    made.inputs["kv_indptr"] = running_sum(used);
    made.inputs["kv_indices"] = indices({std::ssize(listed)}, listed);
    made.inputs["kv_last_page_len"] = indices({count}, last);
  } else {
    made.inputs["block_table"] = indices({count, width}, table);
    made.inputs["kv_len"] = indices({count}, {requests.keys.begin(), requests.keys.end()});
  }
  return validate(made);
}

class PagedKernels : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    kernels_ = GetParam() == "cuda_host" ? cuda::host::implementation({.work_limit = INT64_MAX})
                                         : *std::ranges::find(builtin_implementations(), GetParam(),
                                                              &Implementation::name);
    if (const auto& reason = kernels_->traits().unavailable) {
      GTEST_SKIP() << *reason;
    }
  }

  TensorMap run(const Problem& problem) const {
    const TensorMap outputs = problem.allocate_outputs();
    const Problem presented = as_presented_to(kernels_->traits(), problem);
    EXPECT_TRUE(presented.is_presented);
    const RunResult result = kernels_->run(presented, outputs);
    EXPECT_EQ(result.status, RunResult::Status::done) << result.message;
    return outputs;
  }

  void expect_right_in_any_memory(const Requests& requests) const {
    const TensorMap first = run(paged(requests, {16}));
    const Problem plain = requests.plain();
    Expectation expectation(plain, /*digits50_work=*/0);
    const Judgement judgement = judge(expectation, first, Contract::strict(),
                                      {.grading = Grading::random_inputs, .find_tightest = false});
    EXPECT_EQ(judgement.outcome, Outcome::pass) << judgement.reason;
    for (const Memory& memory : {Memory{1, true}, Memory{7, false, {0, 2, 1, 3}},
                                 Memory{100, true, {3, 1, 2, 0}}, Memory{1024}}) {
      for (const auto& [name, tensor] : run(paged(requests, memory))) {
        EXPECT_TRUE(same_bits(tensor, first.at(name))) << name << " in pages of " << memory.slots;
      }
    }
  }

 private:
  ImplementationPtr kernels_;
};

INSTANTIATE_TEST_SUITE_P(Each, PagedKernels, ::testing::Values("loop", "simd", "cuda_host", "cuda"),
                         [](const auto& test) { return test.param; });

constexpr const char* kCausal = R"({"causal": true, "align": "bottom_right"})";

TEST_P(PagedKernels, DecodesAcrossSplitsOfTheKeys) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_right_in_any_memory({dtype, 16, kCausal, {1, 1, 1, 1}, {2100, 0, 17, 64}});
  }
}

TEST_P(PagedKernels, MixesPrefillAndDecode) {
  for (const DType dtype : {DType::f32, DType::f16}) {
    expect_right_in_any_memory(
        {dtype, 16, kCausal, {70, 1, 0, 3, 2}, {150, 600, 9, 3, 0}, /*packed=*/true});
  }
}

TEST_P(PagedKernels, TakesEveryOptionAndAnyHeadSize) {
  const char* window = R"({"window_left": 70, "softcap": 5, "align": "bottom_right"})";
  for (const int64_t queries : {2, 9}) {
    const Shape all(2, queries);
    expect_right_in_any_memory({DType::f32, 5, window, all, {131, 80}, false, /*masked=*/true});
    expect_right_in_any_memory({DType::bf16, 24, window, all, {131, 80}, false, /*masked=*/true});
  }
}

TEST_P(PagedKernels, GivesASequenceTheSameBitsAloneAsBesideALongOne) {
  const auto first_of = [&](const Shape& keys) {
    const Requests requests{DType::bf16, 16, kCausal, Shape(keys.size(), 1), keys};
    return run(paged(requests, {16})).at("lse").select(0, 0);
  };
  EXPECT_TRUE(same_bits(first_of({300}), first_of({300, 2100})));
  EXPECT_TRUE(same_bits(first_of({1100}), first_of({1100, 2100})));
}

}  // namespace
}  // namespace attncheck
