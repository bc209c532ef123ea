#include "properties/gate/schedule.h"

#include <gtest/gtest.h>

#include <set>

#include "core/testing.h"
#include "reference/sequences.h"
#include "reference/table.h"

namespace attncheck {
namespace {

// The cases of a default run in one type. With no limits, every first draw must be valid.
std::vector<Problem> default_problems(const std::string& variant, const Limits& limits = {}) {
  const Schedule schedule(find_variant(variant), {}, limits.params, 0);
  const bool limited = !limits.dims.items().empty() || !limits.params.empty() || limits.arguments;
  std::vector<Problem> problems;
  for (int64_t i = 0; i < (limited ? 60 : schedule.default_cases(DType::f32)); ++i) {
    const Recipe recipe = schedule.recipe(DType::bf16, i);
    problems.push_back(
        (limited ? generate_first_fit(recipe, limits) : generate(recipe, limits)).problem);
  }
  return problems;
}

TEST(Tables, EveryVariantIsInEveryLayerAndItsClaimsHaveChecks) {
  for (const Variant& variant : all_variants()) {
    EXPECT_NE(reference::entry_for(variant.name).work, nullptr);
    for (const Claim& claim : variant.claims) {
      const bool own = suite_for(variant.name).checks.contains(claim.property);
      const Property& property = find_property(claim.property);
      const bool is_in_every_case = property.scope == Property::Scope::every_case;
      EXPECT_TRUE(own || is_in_every_case || property.prepare != nullptr ||
                  !property.needs_tensor.empty())
          << variant.name << claim.property;
    }
  }
}

TEST(Generators, ReachEveryPairOfFeatures) {
  for (const std::string& variant : variant_names()) {
    std::set<std::string> features;
    std::set<std::pair<std::string, std::string>> pairs;
    for (const Problem& problem : default_problems(variant)) {
      Names names = features_of(problem);
      std::erase_if(names, [](const std::string& name) { return name.starts_with("mixer"); });
      for (const std::string& a : names) {
        features.insert(split(a, '=')[0]);
        for (const std::string& b : names) {
          pairs.emplace(split(a, '=')[0], split(b, '=')[0]);
        }
      }
    }
    // The schema refuses these together.
    for (const std::string offsets : {"cu_seqlens", "cu_seqlens_k"}) {
      for (const std::string limit : {"mask", "bias", "kv_len"}) {
        if (features.contains(offsets) && features.contains(limit)) {
          pairs.insert({{offsets, limit}, {limit, offsets}});
        }
      }
    }
    EXPECT_EQ(pairs.size(), features.size() * features.size()) << variant;
    for (const ParamSpec& spec : find_variant(variant).params) {
      EXPECT_TRUE(features.contains(spec.name) || spec.name.starts_with("mixer") ||
                  spec.only_judges || spec.on_request)
          << variant << spec.name;
    }
  }
}

TEST(Generators, ReachEveryPairOfSelectionsAlsoInPacks) {
  const Names drawn = {"indices", "block_mask", "attention_chunk", "batched_slopes", "lse_sinks"};
  const Schedule schedule(find_variant("softmax"), {}, {}, 0);
  std::set<std::pair<std::string, std::string>> pairs;
  for (int64_t i = 0; i < 300; ++i) {
    Recipe recipe = schedule.recipe(DType::bf16, i);
    recipe.size = Size::tiny;
    const Names features = features_of(generate(recipe, {.specialties = drawn}).problem);
    for (const std::string& a : features) {
      for (const std::string& b : features) {
        pairs.emplace(split(a, '=')[0], split(b, '=')[0]);
      }
    }
  }
  for (const std::string& specialty : drawn) {
    EXPECT_TRUE(pairs.contains({specialty, "cu_seqlens"})) << specialty;
    for (const std::string& other : drawn) {
      EXPECT_TRUE(pairs.contains({specialty, other})) << specialty << " " << other;
    }
  }
}

TEST(Generators, ReachTheShapesWhereKernelsBreak) {
  const std::vector<Problem> problems = default_problems("softmax");
  const auto reached = [&](const std::function<bool(const Problem&)>& wanted) {
    return std::ranges::any_of(problems, wanted);
  };
  for (const int64_t keys : {0, 1, 33, 65}) {
    EXPECT_TRUE(reached([&](const Problem& p) { return p.dim("Lk") == keys; })) << keys;
  }
  EXPECT_TRUE(reached([](const Problem& p) { return p.dim("Lk") >= 32768; }));
  EXPECT_TRUE(reached([](const Problem& p) { return p.dim("Lq") > 2000 && p.dim("Lk") > 2000; }));
  EXPECT_TRUE(
      reached([](const Problem& p) { return p.dim("Lq") > p.dim("Lk") && p.dim("D") % 2 == 1; }));
  EXPECT_TRUE(
      reached([](const Problem& p) { return p.dim("Hq") > p.dim("Hkv") && p.dim("Hkv") > 1; }));

  std::set<int64_t> ranks;
  for (const Problem& problem : default_problems("axial")) {
    ranks.insert(problem.dim("rank"));
  }
  EXPECT_EQ(ranks, (std::set<int64_t>{1, 2, 3, 4, 5, 6}));
}

TEST(Generators, StayInsideTheLimits) {
  const Limits limits{DimRules::parse({"D=64,128", "Lq=128n", "Dv=D", "B=1..2", "Hq=8"}),
                      Params::parse(R"({"align": "top_left"})"), Names{"causal"}};
  std::set<int64_t> head_sizes;
  for (const Problem& problem : default_problems("softmax", limits)) {
    head_sizes.insert(problem.dim("D"));
    EXPECT_EQ(problem.dim("Dv"), problem.dim("D"));
    EXPECT_TRUE(problem.dim("Lq") > 0 && problem.dim("Lq") % 128 == 0);
    EXPECT_TRUE(problem.dim("B") == 1 || problem.dim("B") == 2);
    EXPECT_EQ(problem.dim("Hq"), 8);
    EXPECT_EQ(problem.params.word("align"), "top_left");
    EXPECT_EQ(problem.inputs.size(), 3);
    EXPECT_FALSE(problem.params.is_set("window_left"));
  }
  EXPECT_EQ(head_sizes, (std::set<int64_t>{64, 128}));
  for (const Problem& problem : default_problems("hybrid", {DimRules::parse({"C=48", "L=5..9"})})) {
    EXPECT_EQ(problem.dim("C"), 48);
  }
}

TEST(Generators, PackOnlyForKernelsThatTakeItAndKeepEachSequenceInsideTheLimits) {
  for (const std::string variant : {"softmax", "linear", "gated_delta"}) {
    const Limits plain{.arguments = Names{"causal", "align", "beta", "state_s"}};
    EXPECT_TRUE(std::ranges::none_of(default_problems(variant, plain), reference::is_packed));

    const std::string dim = variant == "softmax" ? "Lq" : "L";
    const Limits limits{DimRules::parse({dim + "=4n"})};
    const Schedule schedule(find_variant(variant), {"packing"}, {}, 0);
    int64_t most_sequences = 0;
    for (int64_t i = 0; i < 24; ++i) {
      const Problem problem = generate_first_fit(schedule.recipe(DType::f32, i), limits).problem;
      most_sequences = std::max(most_sequences, problem.dim("N"));
      for (const reference::Sequence& sequence : reference::sequences_of(problem)) {
        EXPECT_TRUE(sequence.queries.size() > 0 && sequence.queries.size() % 4 == 0) << variant;
      }
    }
    EXPECT_GE(most_sequences, 3) << variant;
  }
}

TEST(Generators, RefuseRulesThatAreMalformedOrFitNothing) {
  for (const char* rule : {"D", "D=", "D=8..4", "D=0n", "D=-1", "D=1.5"}) {
    EXPECT_TRUE(testing::refused([&] { DimRules::parse({rule}); }, "--dim")) << rule;
  }
  EXPECT_TRUE(testing::refused(
      [] {
        default_problems("softmax", {DimRules::parse({"Hq=3", "Hkv=2"})});
      },
      "Hq"));
}

}  // namespace
}  // namespace attncheck
