#include "selftest/faults/catalogue.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "core/presentations/pager.h"
#include "core/presentations/presentation.h"
#include "selftest/faults/quirks.h"

namespace attncheck {
namespace {

using Status = RunResult::Status;

std::map<std::string, Case> load_vectors() {
  std::map<std::string, Case> cases;
  for (const auto& file : std::filesystem::directory_iterator(ATTNCHECK_TEST_DATA "/vectors")) {
    cases[file.path().stem().string()] = load_case(file.path());
  }
  return cases;
}

// The largest error over the largest finite answer. Infinite where NaN or Inf do not match.
double relative_error(const Tensor& got, const Tensor& expected) {
  const std::vector<double> values = got.values();
  const std::vector<double> answers = expected.values();
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < answers.size(); ++i) {
    if (std::isfinite(values[i]) && std::isfinite(answers[i])) {
      error = std::max(error, std::abs(values[i] - answers[i]));
      size = std::max(size, std::abs(answers[i]));
    } else if (values[i] != answers[i] && !(std::isnan(values[i]) && std::isnan(answers[i]))) {
      return INFINITY;
    }
  }
  return error == 0 ? 0 : error / size;
}

// The paged kernels take no other form.
Problem in_form_for(const Implementation& kernel, const Problem& problem) {
  return !contains(kernel.traits().asks_for, "block_table")
             ? problem
             : as_presented(validate(paged_case(problem, {.page_size = 3})));
}

TensorMap outputs_of(const Implementation& kernel, const Problem& problem) {
  TensorMap outputs = problem.allocate_outputs();
  for (const auto& output : outputs) {
    output.second.fill(NAN);
  }
  const RunResult result = kernel.run(in_form_for(kernel, problem), outputs);
  EXPECT_EQ(result.status, Status::done) << kernel.name() << ": " << result.message;
  return outputs;
}

TEST(Controls, MatchTheVectors) {
  // The vectors are small, but the deepest stacks a few dozen roundings.
  constexpr double kRoundings = 256;
  std::set<std::string> exercised;
  for (const auto& [name, stored] : load_vectors()) {
    const Problem problem = validate(stored);
    for (const ImplementationPtr& control : control_kernels()) {
      if (!contains(control->traits().variants, stored.variant)) {
        continue;
      }
      exercised.insert(control->name());
      const Precision precision = control->traits().contract.for_storage(DType::f32);
      // One that quantizes is within a quarter here. Its sharp tests are in quantizing_test.cpp.
      const double unit = precision.quantization.any()
                              ? 0.25 / kRoundings
                              : std::ranges::max(precision.formats, {}, &Format::unit).unit;
      const TensorMap outputs = outputs_of(*control, problem);
      for (const auto& [output, expected] : stored.expected) {
        EXPECT_LE(relative_error(outputs.at(output), expected), kRoundings * unit)
            << control->name() << " on " << name << ", " << output;
      }
    }
  }
  EXPECT_EQ(exercised.size(), control_kernels().size());
}

TEST(Controls, EachRoundsDifferentlyFromThePlainOne) {
  std::vector<Problem> problems;
  for (const auto& [name, stored] : load_vectors()) {
    problems.push_back(validate(stored));
    problems.push_back(with_types(problems.back(), {.storage = DType::bf16}));
  }
  // Several tiles and splits of keys, and in the last channel a subnormal answer.
  constexpr int64_t kKeys = 200;
  Case long_row{.variant = "softmax"};
  long_row.inputs = {{"q", Tensor::zeros(DType::f32, {1, 1, 1, 1})},
                     {"k", Tensor::zeros(DType::f32, {1, 1, kKeys, 1})},
                     {"v", Tensor::zeros(DType::f32, {1, 1, kKeys, 8})}};
  long_row.inputs["q"].fill(1);
  for (int64_t j = 0; j < kKeys; ++j) {
    long_row.inputs["k"].set({0, 0, j, 0}, 0.01 * j);
    for (int64_t c = 0; c < 8; ++c) {
      long_row.inputs["v"].set({0, 0, j, c}, c == 7 ? 1e-40 : std::sin(j * (c + 1)));
    }
  }
  problems.push_back(validate(long_row));
  // Over 7 this is a tie between two codes, and times 1/7 it is not.
  const Tensor token = Tensor::from_values(DType::f32, {1, 1, 1}, std::vector{10.9375});
  const Tensor pool = Tensor::zeros(DType::e4m3, {1, 1, 1, 1});
  problems.push_back(
      validate({.variant = "cache_append",
                .inputs = {{"k", token},
                           {"v", token},
                           {"k_cache", pool},
                           {"v_cache", pool},
                           {"k_descale", Tensor::from_values(DType::f32, {1}, std::vector{7.0})},
                           {"slot_mapping", Tensor::zeros(DType::i64, {1})}}}));

  const Implementation& plain = *control_kernels().front();
  for (const ImplementationPtr& control : control_kernels()) {
    if (control->name().ends_with("-plain")) {
      continue;
    }
    const auto differs = [&](const Problem& problem) {
      const std::string& first = problem.output_specs[0].name;
      return contains(control->traits().variants, problem.variant->name) &&
             !same_bits(outputs_of(*control, problem).at(first),
                        outputs_of(plain, problem).at(first));
    };
    EXPECT_EQ(std::any_of(problems.begin(), problems.end(), differs), control.get() != &plain)
        << control->name();
  }
}

TEST(Controls, DeclineF64) {
  const Problem problem = with_types(validate(load_vectors().at("rope")), {.storage = DType::f64});
  EXPECT_EQ(control_kernels().front()->run(problem, problem.allocate_outputs()).status,
            Status::unsupported);
}

TEST(Catalogue, NamesAreUniqueAndKebabCase) {
  Names names;
  for (const FaultyKernel& kernel : faulty_kernels()) {
    names.push_back(kernel.name);
  }
  for (const ImplementationPtr& control : control_kernels()) {
    names.push_back(control->name());
  }
  for (const std::string& name : names) {
    EXPECT_EQ(std::count(names.begin(), names.end(), name), 1) << name;
    EXPECT_EQ(name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-"), std::string::npos)
        << name;
  }
}

TEST(Catalogue, EachFaultIsConfinedToItsVariant) {
  for (const auto& [name, stored] : load_vectors()) {
    const Problem problem = validate(stored);
    const TensorMap outputs = problem.allocate_outputs();
    for (const FaultyKernel& kernel : faulty_kernels()) {
      ASSERT_EQ(kernel.implementation->traits().variants, Names{kernel.variant});
      if (kernel.variant != stored.variant) {
        EXPECT_EQ(kernel.implementation->run(problem, outputs).status, Status::unsupported)
            << kernel.name << " on " << name;
      }
    }
  }
}

// Every value of 16 bits and every tie between two, and the f32 numbers beside those.
TEST(QuirkRoundings, AreThoseOfCore) {
  for (uint64_t high = 0; high < uint64_t{1} << 32; high += 1 << 12) {
    for (const uint64_t bits : {high - 1, high, high + 1}) {
      const auto x = std::bit_cast<float>(static_cast<uint32_t>(bits));
      for (const DType dtype : {DType::f16, DType::bf16}) {
        const auto wanted = static_cast<float>(round_to(dtype, x));
        const float got = faults::nearest_in(dtype, x);
        if (std::bit_cast<uint32_t>(got) != std::bit_cast<uint32_t>(wanted) &&
            !(std::isnan(got) && std::isnan(wanted))) {
          FAIL() << got << " for " << x << " in " << name_of(dtype);
        }
      }
    }
  }
}

}  // namespace
}  // namespace attncheck
