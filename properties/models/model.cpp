#include "properties/models/model.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"

namespace attncheck {
namespace {

std::string rule_for(const std::string& dim, const Shape& sizes) {
  return fmt::format("{}={}", dim, fmt::join(sizes, ","));
}

const ModelLayer& layer_within(const Model& model, const Variant& variant, const DimRules& rules) {
  const auto first = std::ranges::find(model.layers, variant.name, &ModelLayer::variant);
  if (first == model.layers.end()) {
    refuse("--model {} has no layer that {} states. It has: {}", model.name, variant.name,
           join(model.variants()));
  }
  for (const ModelLayer& layer : model.layers) {
    if (layer.variant == variant.name && rules.allows_all(layer.widths)) {
      return layer;
    }
  }
  Names widths;
  for (const auto& [dim, size] : first->widths) {
    widths.push_back(rule_for(dim, {size}));
  }
  refuse("--model {} has {}, which is outside {}", model.name, join(widths, " "),
         join(rules.items(), " "));
}

DimRules rules_with(const ModelLayer& layer, const DimRules& rules) {
  Names items = rules.items();
  const auto replace = [&](const std::string& dim, const Shape& sizes) {
    std::erase_if(items, [&](std::string item) {
      std::erase(item, ' ');
      return item.starts_with(dim + "=");
    });
    items.push_back(rule_for(dim, sizes));
  };
  for (const auto& [dim, all] : layer.heads) {
    Shape sizes = all;
    std::erase_if(sizes, [&, &name = dim](int64_t size) { return !rules.allows(name, size, {}); });
    if (!sizes.empty()) {
      replace(dim, sizes);
    }
  }
  for (const auto& [dim, size] : layer.widths) {
    replace(dim, {size});
  }
  return DimRules::parse(items);
}

}  // namespace

bool ModelLayer::has_shape(const Dims& dims) const {
  const auto has_count = [&](const auto& entry) {
    return dims.contains(entry.first) && std::ranges::count(entry.second, dims.at(entry.first)) > 0;
  };
  const auto has_width = [&](const auto& entry) { return dims.at(entry.first) == entry.second; };
  return std::ranges::all_of(heads, has_count) && std::ranges::all_of(widths, has_width);
}

Names Model::variants() const {
  Names names;
  for (const ModelLayer& layer : layers) {
    if (!contains(names, layer.variant)) {
      names.push_back(layer.variant);
    }
  }
  return names;
}

Limits narrowed_to(const Model& model, const Variant& variant, Limits limits) {
  const ModelLayer& layer = layer_within(model, variant, limits.dims);
  const auto is_named = [&](const std::string& name) {
    return limits.arguments && limits.accepts(name);
  };
  const auto reaches_kernel = [&](const std::string& name) {
    const bool is_held = contains(layer.held, name) && std::ranges::any_of(layer.holders, is_named);
    return limits.accepts(name) || (is_held && !contains(limits.without, name));
  };
  for (const std::string& name : layer.needs) {
    if (!reaches_kernel(name) && !limits.params.has(name) && !contains(limits.without, name)) {
      refuse("--model {0} uses {1}, which the kernel does not take. --without {1} checks the rest",
             model.name, name);
    }
  }
  limits.dims = rules_with(layer, limits.dims);
  for (const auto& [param, values] : layer.menus) {
    if (reaches_kernel(param) && !limits.params.has(param)) {
      limits.menus[param] = values;
    }
  }
  limits.always = layer.always;
  limits.without.insert(limits.without.end(), layer.without.begin(), layer.without.end());
  if (model.context > 0) {
    limits.context = {layer.length, std::min(model.context, DimRules::kLargest)};
  }
  return limits;
}

}  // namespace attncheck
