#include "properties/gate/shrink.h"

#include <algorithm>
#include <set>

#include "core/error.h"

namespace attncheck {
namespace {

using Choices = decltype(Recipe::choices);

// Lowering these saves most, and seldom loses a fault.
Names repeating_dims(const Problem& problem) {
  return problem.variant->dims_counting({Counts::batch_items, Counts::heads, Counts::query_heads});
}

// The smallest values, and the edges of tiles. They ascend, so that the cheap ones come first.
Shape landmarks_below(int64_t value) {
  std::set<int64_t> values = {0};
  for (int64_t power = 1; power < value; power *= 2) {
    values.insert({power, power + 1});
  }
  return {values.begin(), values.lower_bound(value)};
}

int64_t sum_of_choices(const Generated& generated) {
  int64_t total = 0;
  for (const auto& [name, value] : generated.recipe.choices) {
    total += value;
  }
  return total;
}

int64_t input_elements(const Problem& problem) {
  int64_t total = 0;
  for (const auto& [name, tensor] : problem.inputs) {
    total += tensor.size();
  }
  return total;
}

// A simpler decision can give a larger case, as when two lengths stop differing.
bool is_simpler(const Generated& a, const Generated& b) {
  const auto has_grown = [&](const auto& dim) {
    return b.problem.dims.contains(dim.first) && dim.second > b.problem.dim(dim.first);
  };
  return sum_of_choices(a) < sum_of_choices(b) && std::ranges::none_of(a.problem.dims, has_grown) &&
         input_elements(a.problem) <= input_elements(b.problem);
}

class Shrinker {
 public:
  Shrinker(Generated failing, const Limits& limits,
           const std::function<bool(const Generated&)>& fails,
           const std::function<bool()>& keep_going)
      : failing_(std::move(failing)), limits_(limits), fails_(fails), keep_going_(keep_going) {}

  Generated run() {
    for (const int64_t most : {1, 2}) {
      improves(repeating_dims(failing_.problem), most);
    }
    for (int64_t before = -1; before != sum_of_choices(failing_);) {
      before = sum_of_choices(failing_);
      const Names names = decisions();
      // Landmarks bring each size within a factor of two in few and cheap runs.
      for (const std::string& name : names) {
        lower_to_landmark(name);
      }
      for (const std::string& name : names) {
        bisect(name);
      }
    }
    return failing_;
  }

 private:
  // Heads and batch, then the other sizes, then the rest.
  Names decisions() const {
    Names names;
    for (const auto& [name, value] : failing_.recipe.choices) {
      names.push_back(name);
    }
    const Names repeating = repeating_dims(failing_.problem);
    std::ranges::stable_sort(names, {}, [&](const std::string& name) {
      return std::pair(!contains(repeating, name), !failing_.problem.dims.contains(name));
    });
    return names;
  }

  // 0 for a decision that no longer comes up.
  int64_t value_of(const std::string& name) const {
    const Choices& choices = failing_.recipe.choices;
    const auto found = std::ranges::find(choices, name, &Choices::value_type::first);
    return found == choices.end() ? 0 : found->second;
  }

  void lower_to_landmark(const std::string& name) {
    for (const int64_t value : landmarks_below(value_of(name))) {
      if (improves({name}, value)) {
        return;
      }
    }
  }

  // Finds the threshold of a fault that starts past the last landmark.
  void bisect(const std::string& name) {
    const Shape landmarks = landmarks_below(value_of(name));
    int64_t passing = landmarks.empty() ? 0 : landmarks.back();
    for (int64_t failing = value_of(name); failing - passing > 1;) {
      const int64_t middle = (passing + failing) / 2;
      if (improves({name}, middle)) {
        failing = std::min(middle, value_of(name));
      } else {
        passing = middle;
      }
    }
  }

  bool improves(const Names& names, int64_t most) {
    Recipe recipe = failing_.recipe;
    for (auto& [name, value] : recipe.choices) {
      value = contains(names, name) ? std::min(value, most) : value;
    }
    if (!keep_going_() || recipe.choices == failing_.recipe.choices ||
        !tried_.insert(recipe.choices).second) {
      return false;
    }
    try {
      Generated smaller = generate(recipe, limits_);
      // The limits may turn several values into one.
      const bool is_new =
          smaller.recipe.choices == recipe.choices || tried_.insert(smaller.recipe.choices).second;
      if (!is_new || !is_simpler(smaller, failing_) || !fails_(smaller)) {
        return false;
      }
      failing_ = std::move(smaller);
      return true;
    } catch (const InputError&) {
      return false;
    }
  }

  Generated failing_;
  const Limits& limits_;
  const std::function<bool(const Generated&)>& fails_;
  const std::function<bool()>& keep_going_;
  std::set<Choices> tried_;
};

}  // namespace

Generated shrink(Generated failing, const Limits& limits,
                 const std::function<bool(const Generated&)>& fails,
                 const std::function<bool()>& keep_going) {
  return Shrinker(std::move(failing), limits, fails, keep_going).run();
}

}  // namespace attncheck
