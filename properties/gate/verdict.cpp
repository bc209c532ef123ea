// A pass needs no failure, and enough that was judged.
#include <fmt/core.h>

#include <algorithm>

#include "properties/checks/properties.h"
#include "properties/gate/gate.h"
#include "properties/gate/given_up.h"
#include "reports/coverage.h"

namespace attncheck {
namespace {

using Gaps = std::optional<std::string>;

// One or two cases of a kind may be skipped for what else they happen to have.
constexpr int64_t kSkipsOfAWholeKind = 3;

constexpr const char* kHowToDeclare =
    "Declare what it does not support with --dim, --param, --dtype or --without";

// The first of `names` for which no cell has judged anything.
std::optional<std::string> unjudged(const std::vector<Cell>& cells, const Names& names,
                                    std::string Cell::*field, const Names& properties) {
  for (const std::string& name : names) {
    const auto judged = [&](const Cell& cell) {
      // Watching memory says nothing about the answers, unless that was the question.
      const bool about_memory =
          cell.property == kInputsUnchanged || cell.property == kOutputsWritten;
      return cell.*field == name && (!about_memory || !properties.empty()) &&
             cell.count(Outcome::pass) + cell.count(Outcome::finding) > 0;
    };
    if (std::ranges::none_of(cells, judged)) {
      return name;
    }
  }
  return std::nullopt;
}

Gaps gap_in_cells(const GateSummary& gate, const GateOptions& options,
                  const Names& implementations) {
  const std::pair<const Names&, std::string Cell::*> asked[] = {
      {implementations, &Cell::implementation},
      {options.variants, &Cell::variant},
      {options.properties, &Cell::property}};
  for (const auto& [names, field] : asked) {
    if (const auto name = unjudged(gate.cells, names, field, options.properties)) {
      const bool had_no_case = std::ranges::count(gate.cells, *name, field) == 0;
      return fmt::format("nothing could be judged of '{}'{}", *name,
                         had_no_case ? ", because no case applied. A kernel gets none for a "
                                       "variant, a backward pass or an argument such as "
                                       "cu_seqlens that it does not declare"
                                     : "");
    }
  }
  const auto is_judged = [&](const Cell& cell) {
    return !unjudged({cell}, {cell.variant}, &Cell::variant, options.properties);
  };
  return std::ranges::any_of(gate.cells, is_judged) ? Gaps() : "nothing could be judged";
}

class GapFinder {
 public:
  GapFinder(std::vector<Coverage> all, bool is_shard) : all_(std::move(all)), is_shard_(is_shard) {}

  Gaps find() const {
    for (const Coverage& coverage : all_) {
      if (Gaps gap = find_in(coverage)) {
        return gap;
      }
    }
    return std::nullopt;
  }

 private:
  Gaps find_in(const Coverage& coverage) const {
    const CaseCounts& cases = coverage.cases;
    const std::string who = coverage.implementation.empty() ? "they" : coverage.implementation;
    if (cases.judged + cases.skipped + cases.unclear == 0) {
      return std::nullopt;
    }
    for (const Topic& topic : coverage.topics) {
      if (topic.named && topic.cases.judged == 0 && !is_excused(coverage, topic)) {
        return fmt::format("{} was named, and never judged in {}: {}", topic.name,
                           pass_name(coverage), why_unjudged(topic, who));
      }
    }
    if (cases.skipped > cases.judged) {
      return fmt::format("{} skipped {} cases of {}, and only {} were judged. {}", who,
                         cases.skipped, pass_name(coverage), cases.judged, kHowToDeclare);
    }
    for (const Topic& topic : coverage.topics) {
      const bool is_kind = contains({topic::kProbe, topic::kFeature, topic::kLarge}, topic.kind);
      if (is_kind && topic.cases.judged == 0 && topic.cases.skipped >= kSkipsOfAWholeKind) {
        return fmt::format("{} skipped every case of {} with {}. {}", who, pass_name(coverage),
                           topic.kind == topic::kLarge
                               ? topic.name
                               : fmt::format("the {} '{}'", topic.kind, topic.name),
                           kHowToDeclare);
      }
    }
    return std::nullopt;
  }

  static std::string why_unjudged(const Topic& topic, const std::string& who) {
    if (!topic.obstacle.empty()) {
      return "it is " + topic.obstacle;
    }
    if (topic.cases.skipped + topic.cases.declined > 0) {
      return who + " skipped each such case";
    }
    return topic.cases.unclear > 0 ? "each such case was uninformative or out of range"
                                   : "no case could show it";
  }

  bool is_excused(const Coverage& coverage, const Topic& topic) const {
    if (topic.cases.skipped > 0) {
      // A promise has few cases in a backward pass, and the forward pass may have shown it.
      return topic.kind == topic::kPromise && judged_where(topic, [&](const Coverage& other) {
               return other.implementation == coverage.implementation &&
                      other.variant == coverage.variant;
             });
    }
    if (is_shard_) {
      return topic.obstacle.empty();
    }
    // Not every variant can show every promise, nor does each of several kernels take all sizes.
    return judged_where(topic, [&](const Coverage& other) {
      return topic.kind == topic::kPromise
                 ? other.implementation == coverage.implementation
                 : topic.cases.declined > 0 && pass_name(other) == pass_name(coverage);
    });
  }

  bool judged_where(const Topic& topic, const std::function<bool(const Coverage&)>& counts) const {
    return std::ranges::any_of(all_, [&](const Coverage& other) {
      const Topic* same = find_topic(other, topic.kind, topic.name);
      return same != nullptr && same->cases.judged > 0 && counts(other);
    });
  }

  std::vector<Coverage> all_;
  bool is_shard_;
};

Gaps gap_after_losses(const GateSummary& gate) {
  for (const SkipReason& skip : gate.skips.value_or(std::vector<SkipReason>())) {
    if (skip.reason.starts_with(kGivenUp)) {
      return fmt::format("{} checks of {} were {}", skip.count, skip.implementation, skip.reason);
    }
  }
  return std::nullopt;
}

// Implementations that nobody named answer for the run together.
Gaps gap_in_coverage(const GateSummary& gate, bool each_is_named) {
  const std::vector<Coverage> all = gate.coverage.value_or(std::vector<Coverage>());
  return GapFinder(each_is_named ? all : pooled(all), gate.shards > 1).find();
}

}  // namespace

void decide(Report& report, const GateOptions& options, const Names& named_implementations) {
  const GateSummary& gate = report.gate.value();
  if (std::ranges::any_of(gate.failures, &Failure::fails_gate)) {
    report.verdict = Verdict::fail;
    return;
  }
  Gaps gap = gate.interrupted ? "interrupted" : gap_after_losses(gate);
  if (!gap && gate.cases == 0 && gate.shards > 1) {
    gap = "this shard has no case. Use fewer shards, or more cases";
  }
  gap = gap ? gap : gap_in_cells(gate, options, named_implementations);
  gap = gap ? gap : gap_in_coverage(gate, !named_implementations.empty());
  report.verdict = gap ? Verdict::inconclusive : Verdict::pass;
  report.reason = gap.value_or(report.reason);
}

}  // namespace attncheck
