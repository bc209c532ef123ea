#include "reports/coverage.h"

#include <algorithm>
#include <cctype>
#include <string_view>
#include <tuple>

#include "core/variant.h"

namespace attncheck {
namespace {

// The item of a sorted list that has the key of `blank`, which is inserted if there is none.
template <class Item, class Key>
Item& found_or_inserted(std::vector<Item>& all, const Item& blank, const Key& key) {
  const auto place = std::ranges::lower_bound(all, key(blank), {}, key);
  return place != all.end() && key(*place) == key(blank) ? *place : *all.insert(place, blank);
}

void add_cases(CaseCounts& sum, const CaseCounts& more) {
  sum.judged += more.judged;
  sum.skipped += more.skipped;
  sum.declined += more.declined;
  sum.unclear += more.unclear;
}

void keep_largest(std::map<std::string, int64_t>& largest,
                  const std::map<std::string, int64_t>& more) {
  for (const auto& [name, size] : more) {
    largest[name] = std::max(largest[name], size);
  }
}

std::string without_numbers(const std::string& text) {
  std::string words = text;
  std::erase_if(words, [](unsigned char letter) {
    return std::isdigit(letter) != 0 || letter == '.' || letter == '-' || letter == '+';
  });
  return words;
}

}  // namespace

CaseCounts counts_of(Outcome outcome, bool declared) {
  if (outcome == Outcome::skipped) {
    return declared ? CaseCounts{.declined = 1} : CaseCounts{.skipped = 1};
  }
  const bool is_clear =
      outcome == Outcome::pass || outcome == Outcome::fail || outcome == Outcome::finding;
  return is_clear ? CaseCounts{.judged = 1} : CaseCounts{.unclear = 1};
}

const Topic* find_topic(const Coverage& coverage, const std::string& kind,
                        const std::string& name) {
  const auto found = std::ranges::find_if(coverage.topics, [&](const Topic& topic) {
    return topic.kind == kind && topic.name == name;
  });
  return found == coverage.topics.end() ? nullptr : &*found;
}

Coverage& entry_for(std::vector<Coverage>& all, const Coverage& like) {
  static const Names kVariants = variant_names();
  const auto key = [](const Coverage& one) {
    const auto place = std::ranges::find(kVariants, one.variant) - kVariants.begin();
    return std::tuple(place, std::string_view(one.variant), one.gradients,
                      std::string_view(one.implementation));
  };
  return found_or_inserted(all, {like.variant, like.implementation, like.gradients}, key);
}

void add_coverage(std::vector<Coverage>& all, const Coverage& more) {
  Coverage& sum = entry_for(all, more);
  add_cases(sum.cases, more.cases);
  keep_largest(sum.largest, more.largest);
  keep_largest(sum.largest_when_long, more.largest_when_long);
  keep_largest(sum.models, more.models);
  const auto key = [](const Topic& topic) { return std::tie(topic.kind, topic.name); };
  for (const Topic& topic : more.topics) {
    Topic& same = found_or_inserted(sum.topics, {topic.kind, topic.name}, key);
    add_cases(same.cases, topic.cases);
    same.named = same.named || topic.named;
    same.obstacle = std::max(same.obstacle, topic.obstacle);
  }
}

void add_skip_reason(std::vector<SkipReason>& all, const SkipReason& more) {
  const auto key = [](const SkipReason& skip) {
    return std::pair(skip.implementation, without_numbers(skip.reason));
  };
  SkipReason& same =
      found_or_inserted(all, {more.implementation, more.reason, 0, more.first_case}, key);
  same.count += more.count;
  if (std::tie(more.first_case, more.reason) < std::tie(same.first_case, same.reason)) {
    same.first_case = more.first_case;
    same.reason = more.reason;
  }
}

std::vector<Coverage> pooled(std::vector<Coverage> all) {
  std::vector<Coverage> sums;
  for (Coverage& one : all) {
    one.implementation.clear();
    add_coverage(sums, one);
  }
  return sums;
}

std::string pass_name(const Coverage& coverage) {
  return (coverage.gradients ? "the backward pass of " : "") + coverage.variant;
}

}  // namespace attncheck
