#include <gtest/gtest.h>

#include <algorithm>
#include <variant>

#include "properties/checks/properties.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

// Whether the generator read the preference, and took the word that it names, if any.
bool follows(const Draft& draft, const Preference& preference) {
  const bool is_word = std::holds_alternative<std::string_view>(preference.value);
  return draft.has_read(preference.name) &&
         (!is_word || draft.params().text(preference.name) == preference.text());
}

// Some decisions come up only after others, so one draw may not reach them all.
Names ignored_preferences(Recipe recipe) {
  constexpr uint64_t kMostDraws = 32;
  std::vector<Preference> ignored(recipe.probe.preferred.begin(), recipe.probe.preferred.end());
  const Limits limits;
  for (recipe.seed = 0; recipe.seed < kMostDraws && !ignored.empty(); ++recipe.seed) {
    Draft draft(recipe, limits, Params());
    suite_for(recipe.variant).draw(draft);
    std::erase_if(ignored, [&](const Preference& one) { return follows(draft, one); });
  }
  Names names;
  for (const Preference& preference : ignored) {
    names.emplace_back(preference.name);
  }
  return names;
}

std::vector<Recipe> recipes_with_preferences(const std::string& variant) {
  const Suite& suite = suite_for(variant);
  std::vector<Recipe> recipes;
  const auto add = [&](const Probe& probe, const std::string& property, bool real) {
    recipes.push_back({.variant = variant,
                       .dtype = DType::bf16,
                       .property = property,
                       .probe = probe,
                       .size = probe.smallest,
                       .real = real});
  };
  std::vector<Probe> probes = suite.probes;
  probes.insert(probes.end(), suite.backward_probes.begin(), suite.backward_probes.end());
  for (const auto& [dim, more] : suite.probes_by_dim) {
    EXPECT_TRUE(contains(find_variant(variant).dim_names(), dim)) << variant << " " << dim;
    probes.insert(probes.end(), more.begin(), more.end());
  }
  for (const Probe& probe : probes) {
    add(probe, kAgreement, /*real=*/false);
  }
  for (const auto& [property, preferred] : suite.preferred_by_property) {
    EXPECT_TRUE(find_property(property).applies_to(find_variant(variant))) << variant << property;
    add(kRandom.preferring(preferred), property, /*real=*/false);
  }
  for (const Extras* extras :
       {&suite.real_shapes, &suite.real_shapes_with_gradients, &suite.specialty_shapes,
        &suite.specialty_shapes_with_gradients, &suite.for_quantizers, &suite.edges}) {
    for (const Extra& extra : *extras) {
      const std::string property = extra.property.empty() ? kAgreement : extra.property;
      add(extra.probe.preferring(extra.preferred), find_property(property).name,
          extras != &suite.edges);
    }
  }
  return recipes;
}

TEST(Probes, EveryPreferenceIsReadByItsGenerator) {
  for (const std::string& variant : variant_names()) {
    for (const Recipe& recipe : recipes_with_preferences(variant)) {
      EXPECT_EQ(ignored_preferences(recipe), Names())
          << variant << ", " << recipe.property << " on " << recipe.probe.name;
    }
  }
}

TEST(Probes, AMisspeltNameOrWordIsNoticed) {
  const Probe probe =
      kRandom.preferring({{"casual", true}, {"mask", true}, {"align", "bottom_left"}});
  EXPECT_EQ(ignored_preferences({.variant = "softmax", .property = kAgreement, .probe = probe}),
            (Names{"casual", "align"}));
}

}  // namespace
}  // namespace attncheck
