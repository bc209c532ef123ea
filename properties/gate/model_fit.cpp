#include "properties/gate/model_fit.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"

namespace attncheck {
namespace {

class ModelFit {
 public:
  ModelFit(const std::vector<Candidate>& candidates, GateOptions& options)
      : candidates_(candidates), options_(options), model_(*options.model) {}

  Names apply() && {
    for (const auto& [variant, reason] : model_.unstated) {
      if (is_selected(variant)) {
        warn("leaves out {}: {}", variant, reason);
      }
    }
    choose_forms();
    const Names variants = model_.variants();
    const auto selected =
        std::ranges::count_if(variants, [&](const std::string& one) { return is_selected(one); });
    const bool has_choice = options_.variants.empty() && selected > 1;
    std::erase_if(model_.layers, [&](const ModelLayer& layer) {
      return is_selected(layer.variant) && !admits(layer, has_choice && layer.is_dispensable);
    });
    return std::move(warnings_);
  }

 private:
  template <class... Values>
  void warn(fmt::format_string<Values...> text, Values&&... values) {
    warnings_.push_back(fmt::format("--model {} {}", model_.name,
                                    fmt::format(text, std::forward<Values>(values)...)));
  }

  template <class Test>
  bool any_kernel(const Test& test) const {
    return std::ranges::any_of(
        candidates_, [&](const Candidate& one) { return test(one.implementation->traits()); });
  }

  bool is_selected(const std::string& variant) const {
    return (options_.variants.empty() || contains(options_.variants, variant)) &&
           any_kernel([&](const Traits& traits) { return contains(traits.variants, variant); });
  }

  // A variant's form for a specialty replaces its others under --always, and else goes.
  void choose_forms() {
    Names replaced;
    for (const ModelLayer& layer : model_.layers) {
      if (contains(options_.always, layer.specialty)) {
        replaced.push_back(layer.variant);
      }
    }
    std::erase_if(model_.layers, [&](const ModelLayer& layer) {
      return layer.specialty.empty() == contains(replaced, layer.variant);
    });
  }

  bool is_taken(const ModelLayer& layer, const std::string& name) const {
    const Variant& variant = find_variant(layer.variant);
    const auto takes_it = [&](const Traits& traits) {
      const auto is_asked_for = [&](const std::string& one) {
        return contains(traits.asks_for, one);
      };
      const bool is_later =
          variant.find_specialty(name) != nullptr ||
          (traits.needs_requests && contains(variant.arguments_on_request(), name));
      return is_asked_for(name) || (!traits.arguments && !is_later) ||
             (contains(layer.held, name) && std::ranges::any_of(layer.holders, is_asked_for));
    };
    return options_.params.has(name) || contains(options_.without, name) || any_kernel(takes_it);
  }

  // Warns of what the layer is checked without.
  bool admits(const ModelLayer& layer, bool may_be_left_out) {
    if (may_be_left_out && !options_.dims.allows_all(layer.widths)) {
      return false;
    }
    const auto is_lacking = [&](const std::string& name) { return !is_taken(layer, name); };
    const auto lacking = std::ranges::find_if(layer.needs, is_lacking);
    if (layer.is_dispensable && lacking != layer.needs.end()) {
      if (may_be_left_out) {
        warn("leaves out {}, since the kernel does not ask for {}", layer.variant, *lacking);
        return false;
      }
      if (any_kernel([](const Traits& traits) { return traits.needs_requests; })) {
        refuse(
            "--model {0} uses {1}, which a program gets only under --always {1}. --without {1} "
            "checks the rest",
            model_.name, *lacking);
      }
    }
    const auto unmet = std::ranges::find_if(layer.wishes, is_lacking);
    if (unmet != layer.wishes.end()) {
      warn("uses {}, which the kernel does not ask for. {} is checked without it", *unmet,
           layer.variant);
    }
    if (layer.variant != attention_ && !layer.unread.empty()) {
      warn("does not know how this family uses {}. Fix it with --param", join(layer.unread));
    }
    return true;
  }

  const std::vector<Candidate>& candidates_;
  const GateOptions& options_;
  Model& model_;
  std::string attention_ = model_.layers[0].variant;  // whose unread keys have their own warning
  Names warnings_;
};

}  // namespace

Names fit_model(const std::vector<Candidate>& candidates, GateOptions& options) {
  return options.model ? ModelFit(candidates, options).apply() : Names();
}

}  // namespace attncheck
