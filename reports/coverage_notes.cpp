// Coverage in a few lines.
#include <fmt/core.h>

#include <algorithm>

#include "core/variant.h"
#include "reports/coverage.h"

namespace attncheck {
namespace {

// In the order of the variant's dimensions.
std::string sizes_text(const std::string& variant, const std::map<std::string, int64_t>& sizes) {
  const auto known = std::ranges::find(all_variants(), variant, &Variant::name);
  Names order = known == all_variants().end() ? Names() : known->dim_names();
  order.emplace_back(kGroupSize);
  Names words;
  for (const std::string& dim : order) {
    if (sizes.contains(dim)) {
      words.push_back(fmt::format("{}={}", dim, sizes.at(dim)));
    }
  }
  return join(words, " ");
}

// As many as fit a line.
constexpr size_t kMostInList = 4;

std::string with_rest(const Names& shown, size_t total) {
  const size_t more = total - shown.size();
  return join(shown) + (more > 0 ? fmt::format(", and {} more", more) : "");
}

std::string models_text(const std::map<std::string, int64_t>& models) {
  std::map<int64_t, Names, std::greater<>> by_length;
  for (const auto& [name, tokens] : models) {
    by_length[tokens].push_back(name);
  }
  Names words;
  for (const auto& [tokens, names] : by_length) {
    if (words.size() < kMostInList) {
      words.push_back(fmt::format("{} to {} tokens", names[0], tokens));
    }
  }
  return with_rest(words, models.size());
}

Names judged_topics(const Coverage& coverage, const std::string& kind) {
  Names names;
  for (const Topic& topic : coverage.topics) {
    if (topic.kind == kind && topic.cases.judged > 0) {
      names.push_back(topic.name);
    }
  }
  return names;
}

// From topics such as "k=e4m3", as in "k=e4m3,int8 v=e4m3".
std::string stored_types_text(const Coverage& coverage) {
  std::map<std::string, Names> by_tensor;
  for (const std::string& type : judged_topics(coverage, topic::kType)) {
    if (const Names sides = split(type, '='); sides.size() == 2) {
      by_tensor[sides[0]].push_back(sides[1]);
    }
  }
  Names words;
  for (auto& [tensor, types] : by_tensor) {
    std::ranges::sort(types);
    words.push_back(tensor + "=" + join(types, ","));
  }
  return join(words, " ");
}

Names unjudged_topics(const Coverage& coverage, const Names& kinds) {
  Names names;
  for (const std::string& kind : kinds) {
    for (const Topic& topic : coverage.topics) {
      if (topic.kind == kind && topic.cases.judged == 0) {
        names.push_back(topic.name + (topic.obstacle.empty() ? "" : " (" + topic.obstacle + ")"));
      }
    }
  }
  return names;
}

Names gap_lines(const Coverage& coverage) {
  Names lines;
  const Names never =
      unjudged_topics(coverage, {topic::kType, topic::kSize, topic::kLarge, topic::kRange,
                                 topic::kPromise, topic::kFeature, topic::kEdge});
  if (!never.empty()) {
    lines.push_back("  never judged: " + join(never));
  }
  if (const Names probes = unjudged_topics(coverage, {topic::kProbe}); !probes.empty()) {
    Names shown = probes;
    shown.resize(std::min(shown.size(), kMostInList));
    lines.push_back("  probes never judged: " + with_rest(shown, probes.size()));
  }
  return lines;
}

std::string cases_text(const CaseCounts& cases) {
  Names parts = {fmt::format("{} cases judged", cases.judged)};
  const std::pair<int64_t, const char*> others[] = {
      {cases.skipped, "skipped"},
      {cases.declined, "outside what it takes"},
      {cases.unclear, "uninformative or out of range"}};
  for (const auto& [count, what] : others) {
    if (count > 0) {
      parts.push_back(fmt::format("{} {}", count, what));
    }
  }
  return join(parts);
}

Names full_account(const Coverage& coverage) {
  Names lines = {fmt::format("{} · {}: {}", pass_name(coverage), coverage.implementation,
                             cases_text(coverage.cases))};
  const auto add = [&](const std::string& title, const std::string& text) {
    if (!text.empty() && coverage.cases.judged > 0) {
      lines.push_back(fmt::format("  {}: {}", title, text));
    }
  };
  add("largest", sizes_text(coverage.variant, coverage.largest));
  add(fmt::format("largest past {} tokens", kLongInTokens),
      sizes_text(coverage.variant, coverage.largest_when_long));
  add("at the shapes of", models_text(coverage.models));
  add("with", join(judged_topics(coverage, topic::kFeature)));
  add("stored types", stored_types_text(coverage));
  add("edge values", join(judged_topics(coverage, topic::kEdge)));
  if (coverage.cases.judged > 0) {
    std::ranges::copy(gap_lines(coverage), std::back_inserter(lines));
  }
  return lines;
}

Names brief_account(const Coverage& coverage) {
  Names lines = {fmt::format("{}: up to {}", pass_name(coverage),
                             sizes_text(coverage.variant, coverage.largest))};
  std::ranges::copy(gap_lines(coverage), std::back_inserter(lines));
  return lines;
}

Names accounts(std::vector<Coverage> all) {
  // Two kernels, or one in two variants, each with a backward pass.
  constexpr size_t kMostInFull = 4;
  Names untouched;
  for (const Coverage& coverage : pooled(all)) {
    if (coverage.cases.judged == 0) {
      untouched.push_back(pass_name(coverage));
    }
  }
  std::erase_if(all, [&](const Coverage& one) { return contains(untouched, pass_name(one)); });
  const bool in_full = all.size() <= kMostInFull;
  Names lines;
  for (const Coverage& coverage : in_full ? all : pooled(all)) {
    std::ranges::copy(in_full ? full_account(coverage) : brief_account(coverage),
                      std::back_inserter(lines));
  }
  if (!untouched.empty()) {
    lines.push_back("never judged at all: " + join(untouched));
  }
  return lines;
}

Names skip_lines(std::vector<SkipReason> skips) {
  // A kernel that puts a name or an address in each message would fill the screen.
  constexpr size_t kMostShown = 20;
  std::ranges::stable_sort(skips, std::greater(), &SkipReason::count);
  Names lines;
  for (const SkipReason& skip : skips) {
    if (lines.size() == kMostShown) {
      lines.push_back(
          fmt::format("the JSON report has {} more reasons for skips", skips.size() - kMostShown));
      break;
    }
    lines.push_back(fmt::format("{} skipped {} check{}: {}", skip.implementation, skip.count,
                                skip.count == 1 ? "" : "s", skip.reason));
  }
  return lines;
}

}  // namespace

Names coverage_notes(const GateSummary& gate) {
  Names lines = accounts(gate.coverage.value_or(std::vector<Coverage>()));
  if (gate.limits && !gate.limits->empty()) {
    lines.push_back("only within the declared limits: " + join(*gate.limits, " "));
  }
  std::ranges::copy(skip_lines(gate.skips.value_or(std::vector<SkipReason>())),
                    std::back_inserter(lines));
  return lines;
}

}  // namespace attncheck
