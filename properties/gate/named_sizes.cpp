#include "properties/gate/named_sizes.h"

#include <algorithm>

#include "properties/gate/schedule.h"
#include "properties/gate/specialties.h"
#include "properties/presentations/presentation_suite.h"

namespace attncheck {
namespace {

// A tape of more tokens than this takes minutes.
constexpr int64_t kLongestTape = 300;

class SizeFinder {
 public:
  SizeFinder(const Variant& variant, const Limits& limits, bool gradients)
      : variant_(variant), limits_(limits), gradients_(gradients) {}

  void add(const DimRules::Bound& bound, bool required) {
    const bool is_idle =
        (limits_.offered.empty() && contains(presentation_dims(variant_), bound.dim)) ||
        contains(of_undrawn_specialties(variant_, limits_), bound.dim);
    if (!contains(variant_.dim_names(), bound.dim) || is_idle) {
      return;
    }
    const Attempt end = nearest_possible(bound);
    keep({bound.dim, end.size, required && end.fit != Fit::impossible, end.obstacle});
    // A range that is too long is still tried as far as it can be.
    Attempt shorter = end;
    while (shorter.fit != Fit::possible && bound.inward < 0 && shorter.size / 2 > bound.other_end) {
      shorter = attempt(bound.dim, shorter.size / 2);
      if (shorter.fit == Fit::possible) {
        keep({bound.dim, shorter.size, /*required=*/false});
      }
    }
  }

  const std::vector<NamedSize>& found() const { return found_; }

 private:
  enum class Fit { possible, too_large, impossible };

  struct Attempt {
    int64_t size;
    Fit fit;
    std::string obstacle = {};
  };

  Attempt attempt(const std::string& dim, int64_t size) const {
    const Suite& suite = suite_for(variant_.name);
    if (gradients_ && suite.largest_with_gradients <= Size::small && size > kLongestTape &&
        contains(variant_.lengths(), dim)) {
      return {size, Fit::impossible, "too long for the reference's backward pass"};
    }
    if (!limits_.dims.allows(dim, size, {})) {
      return {size, Fit::impossible, "no case fits it and the other limits"};
    }
    try {
      generate_first_fit(least_recipe_for(dim, size, variant_, gradients_), limits_);
      return {size, Fit::possible};
    } catch (const TooLarge&) {
      return {size, Fit::too_large, limits_.large ? "too large" : "too large without --large"};
    } catch (const InputError&) {
      return {size, Fit::impossible, "no case fits it and the other limits"};
    }
  }

  Attempt nearest_possible(const DimRules::Bound& bound) const {
    // Enough to reach a multiple of any usual count of key heads, and of any tile.
    constexpr int kMostAttempts = 32;
    constexpr int64_t kMostSteps = 1024;
    const Attempt first = attempt(bound.dim, bound.size);
    const int64_t span = bound.inward == 0 ? 0 : (bound.other_end - bound.size) / bound.inward;
    Attempt last = first;
    int attempts = 0;
    for (int64_t step = 1; step <= std::min(span, kMostSteps); ++step) {
      if (last.fit != Fit::impossible || attempts == kMostAttempts) {
        break;
      }
      const int64_t size = bound.size + step * bound.inward;
      if (limits_.dims.allows(bound.dim, size, {})) {
        last = attempt(bound.dim, size);
        ++attempts;
      }
    }
    return last.fit == Fit::impossible ? first : last;
  }

  void keep(const NamedSize& named) {
    const auto same = [&](const NamedSize& other) {
      return other.dim == named.dim && other.size == named.size;
    };
    const auto earlier = std::ranges::find_if(found_, same);
    if (earlier == found_.end()) {
      found_.push_back(named);
      found_.back().under_mods =
          limits_.params.is_set(kScoreMod) || limits_.params.is_set(kMaskMod);
    } else {
      earlier->required = earlier->required || named.required;
    }
  }

  const Variant& variant_;
  const Limits& limits_;
  bool gradients_;
  std::vector<NamedSize> found_;
};

}  // namespace

std::vector<NamedSize> named_sizes(const Variant& variant, const Limits& limits, bool gradients) {
  SizeFinder finder(variant, limits, gradients);
  for (const DimRules::Bound& bound : limits.dims.bounds()) {
    finder.add(bound, /*required=*/true);
  }
  if (limits.context) {
    // Far enough to reach a multiple of any tile. The end of a shorter range is tried anyway.
    constexpr int64_t kReach = 1024;
    const auto& [dim, tokens] = *limits.context;
    for (int64_t size = tokens; size > std::max<int64_t>(0, tokens - kReach); --size) {
      if (limits.dims.allows(dim, size, {})) {
        finder.add({dim, size, -1, 1}, /*required=*/false);
        break;
      }
    }
  }
  for (const std::string& marker : limits.offered) {
    for (const auto& [dim, size] : suite_for(*chosen_by(variant, marker).first).landmarks) {
      if (limits.dims.allows(dim, size, {})) {
        finder.add({dim, size, -1, 1}, /*required=*/false);
      }
    }
  }
  return finder.found();
}

std::vector<Recipe> recipes_for(const NamedSize& named, const Variant& variant, bool gradients) {
  const Suite& suite = suite_for(variant.name);
  const auto own = suite.probes_by_dim.find(named.dim);
  const Size longest = std::min(Size::large, suite.probes[0].largest);
  const std::vector<Probe> usual = {kRandom.up_to(longest), kRandom.up_to(Size::small)};
  std::vector<Probe> probes = own == suite.probes_by_dim.end() ? usual : own->second;
  if (named.under_mods && own != suite.probes_by_dim.end()) {
    probes.insert(probes.begin(), kRandom.up_to(probes[0].largest).preferring(probes[0].preferred));
  }
  std::vector<Recipe> recipes;
  recipes.reserve(probes.size());
  for (const Probe& probe : probes) {
    recipes.push_back(
        {.variant = variant.name,
         .property = gradients ? kGradients : kAgreement,
         .probe = probe,
         .size = std::min(probe.largest, gradients ? suite.largest_with_gradients : Size::huge),
         .gradients = gradients,
         .named_size = std::pair(named.dim, named.size)});
  }
  return recipes;
}

Recipe least_recipe_for(const std::string& dim, int64_t size, const Variant& variant,
                        bool gradients) {
  Recipe recipe = recipes_for({dim, size}, variant, gradients)[0];
  recipe.size = Size::tiny;
  // One of everything, as far as the limits allow. Nothing is then empty, or needlessly large.
  Preferences& least = recipe.probe.preferred;
  for (const Dimension& other : variant.dims) {
    if (!other.is(DimTrait::derived) && (other.repeats() || other.is_length())) {
      least = least.with({{other.name, other.repeats() ? 1 : 2}});
    }
  }
  return recipe;
}

}  // namespace attncheck
