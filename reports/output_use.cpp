#include "reports/output_use.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

namespace attncheck {

void add_output_use(GateSummary& gate, const OutputUse& use) {
  const auto key = [](const OutputUse& one) {
    return std::tie(one.implementation, one.variant, one.output);
  };
  std::vector<OutputUse>& all = gate.outputs ? *gate.outputs : gate.outputs.emplace();
  const auto place = std::ranges::lower_bound(all, key(use), {}, key);
  if (place == all.end() || key(*place) != key(use)) {
    all.insert(place, use);
    return;
  }
  if (use.left_out > 0 && (place->left_out == 0 || use.first_left_out < place->first_left_out)) {
    place->first_left_out = use.first_left_out;
    place->example = use.example;
  }
  place->returned += use.returned;
  place->left_out += use.left_out;
}

std::string describe_erratic(const OutputUse& use) {
  return fmt::format("returned {} in only {} of {} cases, so it was not judged in the others",
                     use.output, use.returned, use.returned + use.left_out);
}

Names output_use_notes(const GateSummary& gate) {
  Names notes;
  std::map<std::string, Names> never;  // by implementation
  for (const OutputUse& use : gate.outputs.value_or(std::vector<OutputUse>())) {
    if (is_erratic(use)) {
      notes.push_back(fmt::format("{} {}, such as {} with {}", use.implementation,
                                  describe_erratic(use), use.variant, use.example));
    } else if (use.returned == 0) {
      never[use.implementation].push_back(fmt::format("{} of {}", use.output, use.variant));
    }
  }
  for (const auto& [implementation, outputs] : never) {
    notes.push_back(fmt::format("{} never returned these, so they were not judged: {}",
                                implementation, join(outputs)));
  }
  return notes;
}

}  // namespace attncheck
