#include "properties/generators/dim_rules.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "reference/sequences.h"

namespace attncheck {

std::optional<DimRules::Term> DimRules::parse_term(const std::string& text) {
  if (!text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0) {
    return Term{.same_as = text};
  }
  if (text.ends_with('n')) {
    const auto step = parse_count(text.substr(0, text.size() - 1));
    return step > 0 ? std::optional(Term{*step, INT64_MAX, *step}) : std::nullopt;
  }
  const size_t dots = text.find("..");
  const auto least = parse_count(text.substr(0, dots));
  const auto most = dots == std::string::npos ? least : parse_count(text.substr(dots + 2));
  return least && most && least <= most ? std::optional(Term{*least, *most}) : std::nullopt;
}

DimRules DimRules::parse(const Names& items) {
  DimRules rules;
  rules.items_ = items;
  for (std::string item : items) {
    std::erase(item, ' ');
    const Names sides = split(item, '=');
    for (const std::string& text : split(sides.back(), ',')) {
      const auto term = parse_term(text);
      if (sides.size() != 2 || !term || sides[0].find_first_of("<>!") != std::string::npos) {
        refuse("--dim {}: expected a form such as D=64,128, Lq=128n, Dv=D or B=1..4", item);
      }
      if (term->least > kLargest) {
        refuse("--dim {}: {} is past the limit of {} for generated cases", item, term->least,
               kLargest);
      }
      rules.rules_[sides[0]].push_back(*term);
    }
  }
  return rules;
}

bool DimRules::limits(std::string_view dim) const {
  const auto refers_to_it = [&](const Term& term) { return term.same_as == dim; };
  return std::ranges::any_of(rules_, [&](const auto& rule) {
    return rule.first == dim || std::ranges::any_of(rule.second, refers_to_it);
  });
}

void DimRules::require_known(const Names& dims) const {
  for (const auto& [dim, terms] : rules_) {
    if (!contains(dims, dim)) {
      refuse_unknown("dimension", dim, dims);
    }
    for (const Term& term : terms) {
      if (!term.same_as.empty() && !contains(dims, term.same_as)) {
        refuse_unknown("dimension", term.same_as, dims);
      }
    }
  }
}

bool DimRules::own_rule_allows(const std::string& dim, int64_t size, const Dims& settled) const {
  const auto rule = rules_.find(dim);
  return rule == rules_.end() || std::ranges::any_of(rule->second, [&](const Term& term) {
           if (term.same_as.empty()) {
             return term.holds(size);
           }
           if (settled.contains(term.same_as)) {
             return settled.at(term.same_as) == size;
           }
           // The other is still open, so it only has to be able to follow.
           Dims assumed = settled;
           assumed[dim] = size;
           return own_rule_allows(term.same_as, size, assumed);
         });
}

bool DimRules::allows(const std::string& dim, int64_t size, const Dims& settled) const {
  if (rules_.empty()) {
    return size <= ceiling(dim);
  }
  // A generator asks about thousands of sizes that this alone turns down.
  if (!own_rule_allows(dim, size, settled) && !settled.contains(dim)) {
    return false;
  }
  Dims dims = settled;
  dims[dim] = size;
  return allows_all(dims);
}

bool DimRules::allows_all(const Dims& dims) const {
  const auto is_passed = [&](const auto& limit) {
    return dims.contains(limit.first) && dims.at(limit.first) > limit.second;
  };
  return std::ranges::none_of(ceilings_, is_passed) &&
         std::ranges::all_of(rules_, [&](const auto& rule) {
           return !dims.contains(rule.first) ||
                  own_rule_allows(rule.first, dims.at(rule.first), dims);
         });
}

bool DimRules::allows_case(const Problem& problem) const {
  if (!allows_all(problem.dims)) {
    return false;
  }
  const auto is_allowed = [&](const reference::Sequence& sequence) {
    return allows_all(sequence.problem.dims);
  };
  return rules_.empty() || problem.is_presented || !reference::is_packed(problem) ||
         std::ranges::all_of(reference::sequences_of(problem), is_allowed);
}

std::vector<int64_t> DimRules::landmarks(std::string_view dim) const {
  std::vector<int64_t> sizes;
  for (const auto& [other, terms] : rules_) {
    for (const Term& term : other == dim || ties(dim, other) ? terms : std::vector<Term>()) {
      if (term.same_as.empty()) {
        sizes.push_back(term.least);
        sizes.push_back(term.most > kLargest ? 2 * term.least : term.most);
      }
    }
  }
  return sizes;
}

std::vector<DimRules::Bound> DimRules::bounds() const {
  std::vector<Bound> found;
  for (const auto& [dim, terms] : rules_) {
    for (const Term& term : terms) {
      if (!term.same_as.empty()) {
        continue;
      }
      found.push_back({dim, term.least, term.least < term.most ? term.step : 0, term.most});
      if (term.least < term.most && term.most <= kLargest) {
        found.push_back({dim, term.most, -term.step, term.least});
      }
    }
  }
  return found;
}

bool DimRules::ties(std::string_view dim, std::string_view other) const {
  const auto follows = [&](std::string_view follower, std::string_view leader) {
    const auto rule = rules_.find(follower);
    return rule != rules_.end() &&
           std::ranges::count(rule->second, leader, &Term::same_as) == std::ssize(rule->second);
  };
  return follows(dim, other) || follows(other, dim);
}

int64_t DimRules::least(std::string_view dim) const {
  const auto rule = rules_.find(dim);
  return rule == rules_.end() ? 0 : std::ranges::min(rule->second, {}, &Term::least).least;
}

int64_t DimRules::ceiling(std::string_view dim) const {
  int64_t most = INT64_MAX;
  for (const auto& [other, size] : ceilings_) {
    most = other == dim || ties(dim, other) ? std::min(most, size) : most;
  }
  return most;
}

DimRules DimRules::with_only(const std::string& dim, int64_t size) const {
  DimRules narrowed = *this;
  narrowed.rules_[dim] = {Term{size, size}};
  return narrowed;
}

}  // namespace attncheck
