#include "properties/conventions/size_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/names.h"

namespace attncheck::conventions {
namespace {

// Each listed size gets cases of its own in the gate.
constexpr int64_t kLongestList = 64;
// An upper end of a range that is past DimRules::kLargest counts as none.
constexpr int64_t kNoEnd = 1'000'000;

// What the sizes above 0 have in common.
struct SizePattern {
  explicit SizePattern(const TriedSizes& tried) {
    for (const auto& [size, is_in] : tried) {
      if (size > 0) {
        (is_in ? in : out).push_back(size);
      }
    }
    for (const int64_t size : in) {
      step = std::gcd(step, size);
    }
    for (const int64_t size : in.empty() ? Shape() : out) {
      if (size % step != 0) {
        continue;
      }
      has_holes = has_holes || (size > in.front() && size < in.back());
      below = size < in.front() ? size : below;
      above = size > in.back() && !above ? size : above;
    }
  }

  bool is_range() const { return step == 1 && !has_holes; }

  // Whether all its multiples are in, as far as is known.
  bool leads_a_series(int64_t size) const {
    // Too many to list. `check` skips the sizes past the end, and shows that.
    const bool ignores_end = !has_holes && in.back() / step > kLongestList;
    const auto is_multiple = [&](int64_t other) { return other > size && other % size == 0; };
    const auto breaks_it = [&](int64_t other) {
      return is_multiple(other) && !(ignores_end && other > in.back());
    };
    return std::ranges::none_of(out, breaks_it) && (!above || std::ranges::any_of(in, is_multiple));
  }

  struct Terms {
    Shape series;
    Shape singles;
  };

  Terms terms() const {
    Terms found;
    for (const int64_t size : in) {
      if (std::ranges::none_of(found.series, [&](int64_t first) { return size % first == 0; })) {
        (leads_a_series(size) ? found.series : found.singles).push_back(size);
      }
    }
    return found;
  }

  // Isolated refusals, which `check` skips and shows. A list would rule out far more.
  bool has_no_rule() const { return in.empty() || (has_holes && 2 * out.size() < in.size()); }

  Shape in;
  Shape out;
  int64_t step = 0;
  // The rest is about multiples of the step that are out.
  bool has_holes = false;
  int64_t below = 0;
  std::optional<int64_t> above;
};

std::string range_of(const SizePattern& pattern, bool takes_zero) {
  const int64_t least = takes_zero && pattern.in.front() == 1 ? 0 : pattern.in.front();
  const int64_t most = pattern.above ? pattern.in.back() : kNoEnd;
  if (least == 1 && !pattern.above) {
    return "1n";
  }
  const std::string range =
      least == most ? std::to_string(least) : fmt::format("{}..{}", least, most);
  return takes_zero && least > 0 ? "0," + range : range;
}

}  // namespace

std::optional<std::string> rule_for(const TriedSizes& tried) {
  const SizePattern pattern(tried);
  const bool takes_zero = tried.contains(0) && tried.at(0);
  if (pattern.out.empty() || pattern.has_no_rule()) {
    return tried.contains(0) && !takes_zero ? std::optional<std::string>("1n") : std::nullopt;
  }
  if (pattern.is_range()) {
    return range_of(pattern, takes_zero);
  }
  const SizePattern::Terms terms = pattern.terms();
  Names words = takes_zero ? Names{"0"} : Names();
  for (const int64_t size : terms.singles) {
    words.push_back(std::to_string(size));
  }
  for (const int64_t size : terms.series) {
    words.push_back(fmt::format("{}n", size));
  }
  return join(words, ",");
}

Shape sizes_to_confirm(const TriedSizes& tried) {
  const SizePattern pattern(tried);
  if (pattern.out.empty() || pattern.has_no_rule()) {
    return {};
  }
  const int64_t step = pattern.step;
  Shape sizes;
  if (!pattern.has_holes) {
    sizes.push_back((pattern.below + pattern.in.front()) / 2 / step * step);
  }
  if (!pattern.has_holes && pattern.above) {
    sizes.push_back((pattern.in.back() + *pattern.above) / 2 / step * step);
  }
  if (const Shape singles = pattern.terms().singles; !pattern.is_range() && !singles.empty()) {
    const int64_t last = std::min(singles.back() + step, kLongestList * step);
    for (int64_t size = step; size <= last; size += step) {
      sizes.push_back(size);
    }
  }
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  std::erase_if(sizes, [&](int64_t size) { return size == 0 || tried.contains(size); });
  return sizes;
}

}  // namespace attncheck::conventions
