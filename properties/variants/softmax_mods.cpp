#include "properties/variants/softmax_mods.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/expressions/domain.h"
#include "core/expressions/reader.h"
#include "properties/variants/packing.h"
#include "properties/variants/softmax_specialties.h"
#include "reference/mods/hidden_keys.h"

namespace attncheck::suites {
namespace {

using expressions::NegativeIndex;
using expressions::Position;
using expressions::Variable;

// The sizes of B, Hq, Lq and Lk, as they grow from the smallest case.
class ModRoom {
 public:
  ModRoom(const Mods& mods, const DimRules& rules) : mods_(mods) {
    const auto least = [&](const char* dim) { return std::max<int64_t>(rules.least(dim), 1); };
    sizes_ = {least("B"), std::max(least("Hq"), least("Hkv")), least("Lq"), least("Lk")};
    if (const auto gap = survey_all(sizes_, NegativeIndex::counts_from_the_end).gap) {
      refuse("no case fits {}", *gap);
    }
  }

  Position largest() {
    using enum Variable;
    grow({kHead});
    grow({kItem});
    // A table of distances that is read a little from its other end was not meant to be.
    const Position smallest = sizes_;
    grow({kQuery, kKey});
    const Position wrapping = std::exchange(sizes_, smallest);
    NegativeIndex negative = NegativeIndex::is_outside;
    grow({kQuery, kKey}, negative);
    if (!fits(sizes_, negative) || 2 * sizes_[kQuery] < wrapping[kQuery]) {
      negative = NegativeIndex::counts_from_the_end;
      sizes_ = wrapping;
    }
    grow({kQuery}, negative);
    grow({kKey}, negative);
    return sizes_;
  }

  // No generator goes further.
  static constexpr int64_t kUnlimited = 2 * DimRules::kLargest;

 private:
  expressions::Survey survey_all(const Position& sizes, NegativeIndex negative) const {
    expressions::Box box = {};
    std::ranges::transform(sizes, box.last.begin(), [](int64_t size) { return size - 1; });
    for (const auto& [name, mod] : {std::pair(kScoreMod, mods_.score), {kMaskMod, mods_.mask}}) {
      expressions::Survey found = mod ? survey(*mod, box, negative) : expressions::Survey();
      if (found.gap) {
        return {fmt::format("{}: {}", name, *found.gap)};
      }
      if (!found.is_complete) {
        return found;
      }
    }
    return {};
  }

  // A search goes from the first positions on, so one that gives up has found a long stretch
  // without a gap. Each case is still checked by itself.
  bool fits(const Position& sizes, NegativeIndex negative) const {
    return !survey_all(sizes, negative).gap;
  }

  void grow(const std::vector<Variable>& axes,
            NegativeIndex negative = NegativeIndex::counts_from_the_end) {
    const auto at_least = [&](int64_t size) {
      Position sizes = sizes_;
      for (const Variable axis : axes) {
        sizes[axis] = std::max(sizes[axis], size);
      }
      return sizes;
    };
    int64_t good = fits(at_least(kUnlimited), negative) ? kUnlimited : 1;
    // Doubling first, since small boxes are the quicker to survey.
    for (int64_t bad = kUnlimited; good + 1 < bad;) {
      const int64_t size = std::min(2 * good, (good + bad) / 2);
      (fits(at_least(size), negative) ? good : bad) = size;
    }
    sizes_ = at_least(good);
  }

  const Mods& mods_;
  Position sizes_ = {};
};

// Readings of one of the two, each with a few of its tokens replaced.
class ModMisreader {
 public:
  ModMisreader(const Problem& problem, const char* name, Conventions& found)
      : problem_(problem), name_(name), found_(found) {}

  void add_all() {
    found_.push_back({fmt::format("no {0}: it ignores the {0}", name_), problem_.to_case()});
    found_.back().reading.params = problem_.given.without(name_);
    for (const char* variable : {"q_idx", "kv_idx", "h"}) {
      for (const char* sign : {"+", "-"}) {
        rename(variable, fmt::format("{} {} 1", variable, sign));
      }
    }
    add("with q_idx and kv_idx exchanged", {{"q_idx", "kv_idx"}, {"kv_idx", "q_idx"}});
    add("with the key head in place of h",
        {{"h", fmt::format("(h // {})", problem_.dim("Hq") / problem_.dim("Hkv"))}});
    add("with q_idx counted so that the last query stands at the last key",
        {{"q_idx", fmt::format("(q_idx + {})", problem_.dim("Lk") - problem_.dim("Lq"))}});
    rename("h", "0");
    rename("b", "0");
    // Each takes a run of the oracle.
    constexpr size_t kMostReadings = 40;
    for (size_t i = 0, first = found_.size(); i < tokens_.size(); ++i) {
      if (found_.size() - first < kMostReadings) {
        add_neighbours_of(i);
      }
    }
  }

 private:
  void push(const std::string& how, const Names& tokens) {
    Case reading = problem_.to_case();
    reading.params = reading.params.with_word(name_, join(tokens, " "));
    found_.push_back({fmt::format("{} {}", name_, how), reading});
  }

  void add(const std::string& how, const std::map<std::string, std::string>& replacements) {
    Names tokens(tokens_.begin(), tokens_.end());
    for (std::string& token : tokens) {
      token = replacements.contains(token) ? replacements.at(token) : token;
    }
    if (!std::ranges::equal(tokens, tokens_)) {
      push(how, tokens);
    }
  }

  void rename(const std::string& variable, const std::string& other) {
    add(fmt::format("with {} in place of {}", other, variable), {{variable, "(" + other + ")"}});
  }

  // The other strictness of a comparison, and the integers next to one.
  void add_neighbours_of(size_t i) {
    const std::string token(tokens_[i]);
    Names others;
    if (token == "<" || token == ">" || token == "<=" || token == ">=") {
      others = {token.size() == 1 ? token + "=" : token.substr(0, 1)};
    } else if (const auto count = parse_count(token)) {
      others = {std::to_string(*count + 1), std::to_string(*count - 1)};
    }
    for (const std::string& other : others) {
      Names tokens(tokens_.begin(), tokens_.end());
      tokens[i] = other;
      push(fmt::format("with {} in place of the {} at character {}", other, token,
                       tokens_[i].data() - text_.data() + 1),
           tokens);
    }
  }

  const Problem& problem_;
  const char* name_;
  Conventions& found_;
  std::string text_ = problem_.params.text(name_);
  std::vector<std::string_view> tokens_ = expressions::tokens_of(text_);
};

Position position_of_pair(const Problem& problem, const Shape& row, int64_t key) {
  const OwnSequence own = own_sequence(problem, row[2]).value_or(OwnSequence());
  return {sequence_of_row(problem, row), row[1], row[2] - own.queries.begin, key - own.keys.begin};
}

}  // namespace

DimRules within_mods(DimRules rules, const Params& params) {
  const Mods mods = read_mods(params);
  if (!mods.score && !mods.mask) {
    return rules;
  }
  const Position most = ModRoom(mods, rules).largest();
  using enum Variable;
  for (const auto& [dim, axis] : {std::pair("B", kItem),
                                  {"N", kItem},
                                  {"Hq", kHead},
                                  {"Hkv", kHead},
                                  {"Lq", kQuery},
                                  {"Lk", kKey}}) {
    if (most[axis] < ModRoom::kUnlimited) {
      rules.set_ceiling(dim, most[axis]);
    }
  }
  return rules;
}

std::optional<std::string> hidden_by_mods(const Problem& problem, const Shape& row, int64_t key) {
  reference::HiddenByMods hidden(problem.mods);
  if (!hidden.may_hide()) {
    return std::nullopt;
  }
  hidden.evaluate(position_of_pair(problem, row, key), 1);
  const char* hider = hidden.hider_of(0);
  return hider != nullptr ? std::optional<std::string>(hider) : std::nullopt;
}

double after_score_mod(const Problem& problem, const Shape& row, int64_t key, double score) {
  if (!problem.mods.score) {
    return score;
  }
  const int result = problem.mods.score->result;
  reference::RunningError steps(*problem.mods.score, {result}, {});
  steps.evaluate(position_of_pair(problem, row, key), std::array{reference::Rounded{score}});
  return steps.at(result, 0).value;
}

void add_mod_readings(const Problem& problem, Conventions& found) {
  for (const char* name : {kScoreMod, kMaskMod}) {
    if (problem.params.is_set(name)) {
      ModMisreader(problem, name, found).add_all();
    }
  }
}

}  // namespace attncheck::suites
