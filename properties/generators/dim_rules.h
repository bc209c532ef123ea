// The shapes that a kernel supports, from --dim.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/problem.h"

namespace attncheck {

using Dims = std::map<std::string, int64_t, std::less<>>;

class DimRules {
 public:
  // The largest size that a rule may ask for: eight times the longest that generators reach.
  static constexpr int64_t kLargest = 1 << 18;

  // Items are "D=64,128", "Lq=128n", "Dv=D" or "B=1..4". A list may mix these forms.
  static DimRules parse(const Names& items);

  const Names& items() const { return items_; }
  bool limits(std::string_view dim) const;

  // Refuses a dimension that is not among these.
  void require_known(const Names& dims) const;

  // Whether `dim` may have this size, given those that are settled so far.
  bool allows(const std::string& dim, int64_t size, const Dims& settled) const;
  bool allows_all(const Dims& dims) const;
  // The problem, and each sequence that is packed in it.
  bool allows_case(const Problem& problem) const;

  // Sizes that the rule names outright, and the ends of its ranges.
  std::vector<int64_t> landmarks(std::string_view dim) const;

  // A size that a run has to judge.
  struct Bound {
    std::string dim;
    int64_t size;
    int64_t inward;  // the step into the range that it ends, or 0 if it is listed by itself
    int64_t other_end;
  };
  // An upper end past kLargest counts as none.
  std::vector<Bound> bounds() const;

  // Whether the two have to be equal.
  bool ties(std::string_view dim, std::string_view other) const;
  // The smallest size that the dimension's own rule allows.
  int64_t least(std::string_view dim) const;
  // These rules, with `dim` at just that size.
  DimRules with_only(const std::string& dim, int64_t size) const;

  // Beside its rule, a dimension may have a size that it never passes. That is no Bound.
  void set_ceiling(const std::string& dim, int64_t size) { ceilings_[dim] = size; }
  int64_t ceiling(std::string_view dim) const;
  const Dims& ceilings() const { return ceilings_; }

 private:
  struct Term {
    int64_t least = 0;
    int64_t most = 0;
    int64_t step = 1;
    std::string same_as;

    bool holds(int64_t size) const { return size >= least && size <= most && size % step == 0; }
  };

  static std::optional<Term> parse_term(const std::string& text);
  bool own_rule_allows(const std::string& dim, int64_t size, const Dims& settled) const;

  Names items_;
  std::map<std::string, std::vector<Term>, std::less<>> rules_;
  Dims ceilings_;
};

}  // namespace attncheck
