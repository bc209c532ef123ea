#include "judge/dropout_pattern.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "core/names.h"
#include "judge/correlation.h"

namespace attncheck {
namespace {

// FlashAttention compares a random byte with a threshold, so its rate is a multiple of this.
constexpr double kRateStep = 1.0 / 256;

// ln 10^10: each family of tests gives a false alarm less than once in so many cases, on each side.
constexpr double kRarity = 23.03;

// Correlating this many weights takes half a second.
constexpr int64_t kMostCorrelated = int64_t{1} << 21;
// Two seeds that share draws share nearly all of them, which a few hundred weights show.
constexpr int64_t kMostCorrelatedBetweenSeeds = int64_t{1} << 13;

// The smallest tile in use, which divides the others.
constexpr int64_t kPatternTile = 16;

using Position = std::array<int64_t, 4>;  // batch item, head, query, key

const char* word_for(Fate fate) {
  return fate == Fate::dropped ? "dropped" : "kept";
}

struct DropCount {
  double weights = 0;
  double dropped = 0;

  void add(Fate fate) {
    weights += fate != Fate::unknown ? 1 : 0;
    dropped += fate == Fate::dropped ? 1 : 0;
  }

  double share() const { return dropped / weights; }
  std::string percent() const { return fmt::format("{:.3g}%", 100 * share()); }
};

// The chances of a drop that are no fault.
struct RateRange {
  double least;
  double most;

  static RateRange around(double rate) {
    return {std::max(rate - kRateStep, 0.0), std::min(rate + kRateStep, 1.0)};
  }

  // By Chernoff's bound, so few or so many drops have a chance below exp(−surprise). It is 0 where
  // it is certainly below `enough`.
  double surprise(const DropCount& count, double enough) const {
    if (count.weights == 0) {
      return 0;
    }
    const double found = count.share();
    const double nearest = std::clamp(found, least, most);
    // χ² bounds the divergence, and spares nearly all logarithms.
    const double gap = found - nearest;
    if (count.weights * gap * gap <= enough * nearest * (1 - nearest)) {
      return 0;
    }
    const auto term = [](double x, double y) { return x > 0 ? x * std::log(x / y) : 0; };
    return count.weights * (term(found, nearest) + term(1 - found, 1 - nearest));
  }
};

// The test of a family that is furthest past its limit.
struct Anomaly {
  double excess = 0;
  int64_t index = -1;
  DropCount count;

  void consider(const RateRange& allowed, double limit, int64_t at, const DropCount& candidate) {
    const double beyond = allowed.surprise(candidate, limit) - limit;
    if (beyond > excess) {
      *this = {beyond, at, candidate};
    }
  }
};

// Each of `tests` then gets an equal share of the family's chance of a false alarm.
double limit_among(double tests) {
  return kRarity + std::log(std::max(tests, 1.0));
}

// One way to divide the weights into groups, each of which has to have the rate.
struct Grouping {
  int64_t (*group_of)(const Position&, const Shape&);
  std::string (*describe)(int64_t group, const Shape&);
};

constexpr Grouping kGroupings[] = {
    {[](const Position&, const Shape&) { return int64_t{0}; },
     [](int64_t, const Shape&) { return std::string(); }},
    {[](const Position& at, const Shape&) { return at[0]; },
     [](int64_t b, const Shape&) { return fmt::format(" of batch item {}", b); }},
    {[](const Position& at, const Shape& n) { return at[0] * n[1] + at[1]; },
     [](int64_t head, const Shape& n) {
       return fmt::format(" of batch item {}, head {}", head / n[1], head % n[1]);
     }},
    {[](const Position& at, const Shape& n) { return (at[0] * n[1] + at[1]) * n[2] + at[2]; },
     [](int64_t row, const Shape& n) {
       return fmt::format(" of batch item {}, head {}, query {}", row / n[2] / n[1],
                          row / n[2] % n[1], row % n[2]);
     }},
    {[](const Position& at, const Shape&) { return at[2]; },
     [](int64_t query, const Shape&) { return fmt::format(" of query {}", query); }},
    {[](const Position& at, const Shape&) { return at[3]; },
     [](int64_t key, const Shape&) { return fmt::format(" of key {}", key); }},
    {[](const Position& at, const Shape&) { return at[2] / kPatternTile; },
     [](int64_t tile, const Shape&) {
       return fmt::format(" of the {} queries from {} on", kPatternTile, tile * kPatternTile);
     }},
    {[](const Position& at, const Shape&) { return at[3] / kPatternTile; },
     [](int64_t tile, const Shape&) {
       return fmt::format(" of the {} keys from {} on", kPatternTile, tile * kPatternTile);
     }},
    {[](const Position& at, const Shape&) { return at[3] % kPatternTile; },
     [](int64_t lane, const Shape&) {
       return fmt::format(" whose key is {} modulo {}", lane, kPatternTile);
     }},
    {[](const Position& at, const Shape& n) { return at[3] - at[2] + n[2]; },
     [](int64_t diagonal, const Shape& n) {
       return fmt::format(" whose key minus query is {}", diagonal - n[2]);
     }},
};

std::vector<DropCount> count_by_group(const DropoutPattern& pattern, const Grouping& grouping) {
  const Shape& n = pattern.shape;
  std::vector<DropCount> counts(1);
  auto fate = pattern.fates.begin();
  for (int64_t row = 0; row < n[0] * n[1] * n[2]; ++row) {
    Position at = {row / n[2] / n[1], row / n[2] % n[1], row % n[2], 0};
    for (; at[3] < n[3]; ++at[3], ++fate) {
      if (*fate == Fate::unknown) {
        continue;
      }
      const int64_t group = grouping.group_of(at, n);
      counts.resize(std::max(std::ssize(counts), group + 1));
      counts[group].add(*fate);
    }
  }
  return counts;
}

// The last rows of each head, which see the most keys, up to so many weights.
DropoutPattern cropped(const DropoutPattern& pattern, int64_t most) {
  const Shape& n = pattern.shape;
  const int64_t rows = std::clamp<int64_t>(most / (n[0] * n[1] * n[3]), 1, n[2]);
  DropoutPattern part{{n[0], n[1], rows, n[3]}, {}};
  for (int64_t head = 1; head <= n[0] * n[1] && std::ssize(part.fates) < most; ++head) {
    const auto end = pattern.fates.begin() + head * n[2] * n[3];
    part.fates.insert(part.fates.end(), end - rows * n[3], end);
  }
  return part;
}

// Laid out in row-major order, weights that are the same way apart along the four axes are the same
// distance apart. So one correlation tries every way in which heads, rows or tiles could repeat.
class Echoes {
 public:
  // `given` is the fate in `first` on which the other weight's should not depend.
  Echoes(const DropoutPattern& first, const DropoutPattern& second, Fate given, int64_t most)
      : first_(cropped(first, most)), second_(cropped(second, most)), given_(given) {}

  // Over the distances from `nearest` on.
  Anomaly strongest(const RateRange& allowed, int64_t nearest) const {
    const int64_t size = std::ssize(first_.fates);
    const Correlation with(flags(first_, [&](Fate fate) { return fate == given_; }));
    const auto weights = with(flags(second_, [](Fate fate) { return fate != Fate::unknown; }));
    const auto dropped = with(flags(second_, [](Fate fate) { return fate == Fate::dropped; }));
    // How many pairs a distance has is itself drawn, so each possible number counts as a test.
    const double limit = limit_among(2 * static_cast<double>(size) * static_cast<double>(size));
    Anomaly anomaly;
    for (int64_t distance = std::max(nearest, 1 - size); distance < size; ++distance) {
      const int64_t at = distance + size - 1;
      anomaly.consider(allowed, limit, distance, {weights[at], dropped[at]});
    }
    return anomaly;
  }

  // "of the 120 weights that lie +1 heads from a dropped one"
  std::string describe(const Anomaly& anomaly) const {
    constexpr const char* kAxes[] = {"batch item", "head", "query", "key"};
    const Position step = usual_step(anomaly.index);
    Names parts;
    for (size_t axis = 0; axis < step.size(); ++axis) {
      if (step[axis] != 0) {
        parts.push_back(fmt::format("{} {:+}", kAxes[axis], step[axis]));
      }
    }
    return fmt::format("of the {:.0f} weights {} a {} one", anomaly.count.weights,
                       parts.empty() ? "in the place of" : "at (" + join(parts) + ") from",
                       word_for(given_));
  }

 private:
  template <class Test>
  static std::vector<double> flags(const DropoutPattern& pattern, Test test) {
    std::vector<double> values(pattern.fates.size());
    std::ranges::transform(pattern.fates, values.begin(), test);
    return values;
  }

  // A distance that runs past the end of a row stands for two steps.
  Position usual_step(int64_t distance) const {
    const int64_t size = std::ssize(first_.fates);
    std::map<Position, int64_t> votes;
    for (int64_t from = std::max<int64_t>(0, -distance); std::max(from, from + distance) < size;
         ++from) {
      if (first_.fates[from] == given_ && second_.fates[from + distance] != Fate::unknown) {
        const Shape a = unravel(from, first_.shape);
        const Shape b = unravel(from + distance, first_.shape);
        votes[{b[0] - a[0], b[1] - a[1], b[2] - a[2], b[3] - a[3]}] +=
            second_.fates[from + distance] == given_ ? 1 : 0;
      }
    }
    return std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  }

  DropoutPattern first_;
  DropoutPattern second_;
  Fate given_;
};

// The rarer fate says more about a weight that repeats it.
Fate telling_fate(double rate) {
  return rate <= 0.5 ? Fate::dropped : Fate::kept;
}

// The weights below the diagonal whose mirror image above it has the given fate. No one distance
// separates such pairs.
DropCount mirror_images(const DropoutPattern& pattern, Fate given) {
  const Shape& n = pattern.shape;
  DropCount count;
  for (int64_t head = 0; head < n[0] * n[1]; ++head) {
    const Fate* fates = pattern.fates.data() + head * n[2] * n[3];
    for (int64_t query = 1; query < std::min(n[2], n[3]); ++query) {
      for (int64_t key = 0; key < query; ++key) {
        if (fates[key * n[3] + query] == given) {
          count.add(fates[query * n[3] + key]);
        }
      }
    }
  }
  return count;
}

// A wrong rate must not pass for dependence.
RateRange allowing_for(const DropCount& all, double rate) {
  const RateRange range = RateRange::around(rate);
  return {std::min(range.least, all.share()), std::max(range.most, all.share())};
}

// A fault, and how far past its limit the test is that shows it.
struct Sign {
  double excess = 0;
  std::optional<PatternFault> fault = {};
};

Sign wrong_rate_in(const Grouping& grouping, const DropoutPattern& pattern, const DropCount& all,
                   double rate) {
  const std::vector<DropCount> counts = count_by_group(pattern, grouping);
  const double limit = limit_among(static_cast<double>(counts.size()));
  Anomaly anomaly;
  for (int64_t group = 0; group < std::ssize(counts); ++group) {
    anomaly.consider(RateRange::around(rate), limit, group, counts[group]);
  }
  if (anomaly.excess == 0) {
    return {};
  }
  const bool is_opposite = RateRange::around(1 - rate).surprise(all, 1) < kRarity &&
                           RateRange::around(rate).surprise(all, 1) > kRarity;
  return {anomaly.excess,
          PatternFault{"rate",
                       fmt::format("it drops {} of the {:.0f} weights{}, where dropout_p is {}{}",
                                   anomaly.count.percent(), anomaly.count.weights,
                                   grouping.describe(anomaly.index, pattern.shape), rate,
                                   is_opposite ? ", as if that were the share to keep" : "")}};
}

Sign dependence(const Anomaly& anomaly, const std::string& which, double rate) {
  return {
      anomaly.excess,
      PatternFault{
          "independence",
          fmt::format("its dropout pattern repeats itself: {}, it drops {}, where dropout_p is {}",
                      which, anomaly.count.percent(), rate)}};
}

Sign repeat_in(const DropoutPattern& pattern, const DropCount& all, double rate) {
  const Echoes echoes(pattern, pattern, telling_fate(rate), kMostCorrelated);
  const Anomaly echo = echoes.strongest(allowing_for(all, rate), /*nearest=*/1);
  return echo.excess == 0 ? Sign() : dependence(echo, echoes.describe(echo), rate);
}

Sign symmetry_in(const DropoutPattern& pattern, const DropCount& all, double rate) {
  Anomaly anomaly;
  anomaly.consider(allowing_for(all, rate), kRarity, 0, mirror_images(pattern, telling_fate(rate)));
  const std::string which =
      fmt::format("of the {:.0f} weights with the query and key of a {} one exchanged",
                  anomaly.count.weights, word_for(telling_fate(rate)));
  return anomaly.excess == 0 ? Sign() : dependence(anomaly, which, rate);
}

}  // namespace

std::optional<PatternFault> find_pattern_fault(const DropoutPattern& pattern, double rate) {
  const DropCount all = count_by_group(pattern, kGroupings[0])[0];
  if (all.weights == 0) {
    return std::nullopt;
  }
  std::vector<Sign> signs;
  for (const Grouping& grouping : kGroupings) {
    signs.push_back(wrong_rate_in(grouping, pattern, all, rate));
  }
  signs.push_back(repeat_in(pattern, all, rate));
  signs.push_back(symmetry_in(pattern, all, rate));
  return std::ranges::max(signs, {}, &Sign::excess).fault;
}

std::optional<PatternFault> find_shared_draws(const DropoutPattern& first,
                                              const DropoutPattern& second, double rate,
                                              const std::string& seeds) {
  const DropCount all = count_by_group(second, kGroupings[0])[0];
  if (all.weights == 0) {
    return std::nullopt;
  }
  const Echoes echoes(first, second, telling_fate(rate), kMostCorrelatedBetweenSeeds);
  const Anomaly echo = echoes.strongest(allowing_for(all, rate), /*nearest=*/INT64_MIN);
  if (echo.excess == 0) {
    return std::nullopt;
  }
  return PatternFault{
      "seed", fmt::format("{} share their draws: {} under the first, the second drops {}, where "
                          "dropout_p is {}",
                          seeds, echoes.describe(echo), echo.count.percent(), rate)};
}

}  // namespace attncheck
