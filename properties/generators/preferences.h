// The values that a probe asks for where the generator would draw them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "properties/generators/edges.h"

namespace attncheck {

// A size for a dimension, true or false for a decision or an optional tensor, or a parameter's
// value. For a parameter that is no flag, false asks for the first value and true for any other.
// The texts are literals, or belong to a schema. A test fails on a name that no generator reads.
struct Preference {
  using Value = std::variant<bool, int64_t, double, std::string_view>;

  Preference(std::string_view decision, Value wanted) : name(decision), value(wanted) {}
  // Implicit, so that an edge can stand in a list of preferences.
  Preference(Edge wanted) : name(name_of(wanted)), value(true), edge(wanted) {}

  bool is_number() const;
  // The value as a user would type it.
  std::string text() const;

  std::string_view name;
  Value value;
  std::optional<Edge> edge;
};

// A decision of a generator, by the name that it has there. Calling it states a preference.
template <class T>
struct Decision {
  std::string_view name;

  Preference operator()(T wanted) const { return {name, wanted}; }
};

class Preferences {
 public:
  Preferences() = default;
  Preferences(std::initializer_list<Preference> items) : items_(items) {}

  const Preference* find(std::string_view name) const;
  // Those of `more` win.
  Preferences with(const Preferences& more) const;

  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<Preference> items_;
};

}  // namespace attncheck
