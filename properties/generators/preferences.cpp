#include "properties/generators/preferences.h"

#include <fmt/core.h>

#include <algorithm>

namespace attncheck {

bool Preference::is_number() const {
  return std::holds_alternative<int64_t>(value) || std::holds_alternative<double>(value);
}

std::string Preference::text() const {
  return std::visit([](const auto& held) { return fmt::format("{}", held); }, value);
}

const Preference* Preferences::find(std::string_view name) const {
  const auto found = std::ranges::find(items_, name, &Preference::name);
  return found == items_.end() ? nullptr : &*found;
}

Preferences Preferences::with(const Preferences& more) const {
  Preferences both = *this;
  std::erase_if(both.items_, [&](const Preference& own) { return more.find(own.name) != nullptr; });
  both.items_.insert(both.items_.end(), more.begin(), more.end());
  return both;
}

}  // namespace attncheck
