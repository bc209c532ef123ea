#include "properties/gate/case_list.h"

#include <algorithm>

#include "properties/gate/specialties.h"
#include "properties/variants/parts.h"

namespace attncheck {
namespace {

// That leaves a side batch of softmax over three rounds of every probe and property.
constexpr int64_t kSideBatchDivisor = 3;

bool is_ruled_out(const Extra& extra, const Limits& limits, const Names& optional) {
  const auto is_ruled_out_edge = [&](const Preference& preference) {
    return preference.edge && contains(limits.without, preference.name);
  };
  const std::string_view first = extra.preferred.begin()->name;
  const Preference* packs = extra.preferred.find("cu_seqlens");
  const auto is_lacking = [&](std::string_view name) {
    return contains(optional, name) && !limits.accepts(name) && !limits.params.has(name) &&
           !contains(limits.specialties, name);
  };
  return is_lacking(first) || (packs != nullptr && is_lacking(packs->name)) ||
         std::ranges::any_of(extra.preferred, is_ruled_out_edge);
}

// So that any first part has its share of both.
std::vector<Recipe> interleaved(const std::vector<Recipe>& a, const std::vector<Recipe>& b) {
  std::vector<Recipe> both;
  for (size_t i = 0, j = 0; i < a.size() || j < b.size();) {
    const bool from_a = i < a.size() && i * b.size() <= j * a.size();
    both.push_back(from_a ? a[i++] : b[j++]);
  }
  return both;
}

Extras edges_for(const Suite& suite, bool gradients) {
  if (!gradients) {
    return suite.edges;
  }
  Extras edges = suites::with_each({Edge::tiny_grad_out, Edge::huge_grad_out});
  // The tape is too slow for more.
  if (suite.largest_with_gradients > Size::small) {
    edges.insert(edges.end(), suite.edges.begin(), suite.edges.end());
  }
  return edges;
}

}  // namespace

std::vector<Recipe> extras_for(const Schedule& schedule, const Limits& limits,
                               const Names& optional) {
  const Suite& suite = suite_for(schedule.variant().name);
  const bool gradients = schedule.has_gradients();
  const auto add = [&](const Extras& extras, Size size, bool real, std::vector<Recipe>& recipes) {
    for (const Extra& extra : extras) {
      const std::string usual = gradients ? kGradients : kAgreement;
      const std::string property = extra.property.empty() ? usual : extra.property;
      if (schedule.first_of(property) && !is_ruled_out(extra, limits, optional)) {
        recipes.push_back({.variant = schedule.variant().name,
                           .property = property,
                           .probe = extra.probe.preferring(extra.preferred),
                           .size = size,
                           .gradients = gradients,
                           .real = real});
      }
    }
  };
  std::vector<Recipe> shapes;
  if (limits.for_quantizers) {
    add(suite.for_quantizers, Size::large, true, shapes);
    return shapes;
  }
  Extras special = gradients ? suite.specialty_shapes_with_gradients : suite.specialty_shapes;
  std::erase_if(special, [&](const Extra& extra) {
    return !contains(limits.specialties, extra.preferred.begin()->name);
  });
  add(special, Size::large, true, shapes);
  if (is_side_batch(limits)) {
    return shapes;
  }
  if (suite.shapes_within != nullptr) {
    add(suite.shapes_within(limits), Size::large, true, shapes);
  }
  add(gradients ? suite.real_shapes_with_gradients : suite.real_shapes, Size::large, true, shapes);
  std::vector<Recipe> edges;
  for (const Size size : {Size::small, Size::medium, Size::tiny}) {
    const Size most = gradients ? suite.largest_with_gradients : Size::huge;
    add(edges_for(suite, gradients), std::min(size, most), false, edges);
  }
  return interleaved(shapes, edges);
}

CaseList::CaseList(Schedule schedule, DType dtype, const Supplement& supplement,
                   std::optional<int64_t> cases)
    : schedule_(std::move(schedule)),
      dtype_(dtype),
      rounds_(schedule_.default_cases(dtype) / (supplement.is_side_batch ? kSideBatchDivisor : 1)),
      extras_(supplement.extras),
      extra_count_(std::ssize(extras_)) {
  if (supplement.has_only_extras) {
    rounds_ = 0;
    extra_count_ = std::min(extra_count_, cases.value_or(extra_count_));
    return;
  }
  if (!cases) {
    add_sizes(supplement.sizes, INT64_MAX);
    return;
  }
  const int64_t total = *cases;
  extra_count_ = total * extra_count_ / (rounds_ + extra_count_);
  add_sizes(supplement.sizes, total / 4);
  // Each named size gets a case, even past the total. Only the rounds try every probe and property,
  // so they keep a third of it: with more, the total would be passed at common --cases.
  rounds_ = std::max(total - extra_count_ - std::ssize(asked_), (total + 2) / 3);
  add_promises(supplement.promises);
}

void CaseList::add_sizes(const std::vector<NamedSize>& sizes, int64_t wanted) {
  std::vector<Recipe> further;
  for (const NamedSize& named : sizes) {
    if (!named.obstacle.empty()) {
      continue;
    }
    std::vector<Recipe> recipes =
        recipes_for(named, schedule_.variant(), schedule_.has_gradients());
    if (!schedule_.first_of(recipes[0].property)) {
      // The run is of other properties than agreement.
      for (int64_t i = 0; i < std::ssize(recipes); ++i) {
        recipes[i] = schedule_.recipe(dtype_, i);
        recipes[i].named_size = {named.dim, named.size};
      }
    }
    asked_.push_back(recipes[0]);
    further.insert(further.end(), recipes.begin() + 1, recipes.end());
  }
  further.resize(std::clamp<int64_t>(wanted - std::ssize(asked_), 0, std::ssize(further)));
  asked_.insert(asked_.end(), further.begin(), further.end());
}

void CaseList::add_promises(const Names& promises) {
  // A promise has nothing to compare in about one case of three.
  constexpr int64_t kLeastRounds = 4;
  for (const std::string& promise : promises) {
    const auto first = schedule_.first_of(promise);
    for (int64_t round = 0; first && round < kLeastRounds; ++round) {
      const int64_t index = *first + round * schedule_.round_length();
      if (index >= rounds_) {
        asked_.push_back(schedule_.recipe(dtype_, index));
      }
    }
  }
}

int64_t CaseList::most_telling(int64_t turn) const {
  const int64_t early = std::min(rounds_, 2 * schedule_.round_length());
  const int64_t beside_rounds = size() - rounds_;
  if (turn < early) {
    return turn;
  }
  return turn < early + beside_rounds ? rounds_ + turn - early : turn - beside_rounds;
}

Recipe CaseList::recipe(int64_t index) const {
  if (index < rounds_) {
    return schedule_.recipe(dtype_, index);
  }
  const int64_t place = index - rounds_;
  Recipe recipe =
      place < extra_count_ ? extras_[place % std::ssize(extras_)] : asked_[place - extra_count_];
  recipe.dtype = dtype_;
  // Counted down, so that no round has the same seed.
  recipe.seed = schedule_.seed_of(dtype_, -1 - place);
  return recipe;
}

}  // namespace attncheck
