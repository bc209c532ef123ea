#include "tools/cli/layout_advice.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/layout.h"

namespace attncheck::cli {
namespace {

// The advice is worded once for all the variants of a report.
bool is_sequence_first(const std::string& tensor, const Names& layout) {
  const Layout parsed = Layout::parse(layout);
  return std::ranges::any_of(all_variants(), [&](const Variant& variant) {
    return parsed.is_sequence_first(tensor, variant);
  });
}

std::string as_options(const Names& layout) {
  return "--layout " + join(layout, " --layout ");
}

std::string advice_to_change(const Names& from, const Names& to) {
  if (to.empty()) {
    return "leave out " + as_options(from);
  }
  Names added = to;
  std::erase_if(added, [&](const std::string& item) { return contains(from, item); });
  return added.size() + from.size() == to.size()
             ? "try " + as_options(added)
             : fmt::format("try {} in place of {}", as_options(to), as_options(from));
}

}  // namespace

std::string advice_to_exchange_all(const Names& layout) {
  Names exchanged = contains(layout, "bshd") ? Names() : Names{"bshd"};
  for (const std::string& item : layout) {
    const std::string tensor = item.substr(0, item.rfind('='));
    const bool was_sequence_first = item.ends_with("bshd");
    if (tensor != item && is_sequence_first(tensor, exchanged) == was_sequence_first) {
      exchanged.push_back(tensor + (was_sequence_first ? "=bhsd" : "=bshd"));
    }
  }
  return advice_to_change(layout, exchanged);
}

std::string advice_to_exchange(const std::string& tensor, const Names& layout) {
  const bool was_sequence_first = is_sequence_first(tensor, layout);
  Names changed = layout;
  std::erase_if(changed, [&](const std::string& item) { return item.starts_with(tensor + "="); });
  if (is_sequence_first(tensor, changed) == was_sequence_first) {
    changed.push_back(tensor + (was_sequence_first ? "=bhsd" : "=bshd"));
  }
  return advice_to_change(layout, changed);
}

void fit_advice_to_layout(Names& diagnosis, const Names& layout) {
  const std::pair<std::string, std::string> changes[] = {
      {advice_to_exchange_all({}), advice_to_exchange_all(layout)},
      {advice_to_exchange("out", {}), advice_to_exchange("out", layout)}};
  for (std::string& line : diagnosis) {
    for (const auto& [plain, fitting] : changes) {
      if (const size_t at = line.find(plain); at != std::string::npos) {
        line.replace(at, plain.size(), fitting);
        break;
      }
    }
  }
}

void fit_advice_to_layout(Report& report, const Names& layout) {
  for (Comparison& comparison : report.comparisons) {
    for (ComparedResult& result : comparison.results) {
      fit_advice_to_layout(result.diagnosis, layout);
    }
  }
  if (report.gate) {
    for (Failure& failure : report.gate->failures) {
      fit_advice_to_layout(failure.diagnosis, layout);
    }
  }
}

}  // namespace attncheck::cli
