#include "judge/local_grade.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/hash.h"
#include "judge/repeats.h"
#include "reference/budgets/error_model.h"

namespace attncheck {
namespace {

// The chance that some group of a correct output passes its limit, if errors are Gaussian.
constexpr double kFalseAlarmChance = 1e-8;

// The expected error is an estimate: correct kernels grade up to 1.3 on whole outputs.
constexpr double kSigmaSlack = 1.5;

// A lone row's expected error is as uncertain as a variance from this many samples: an ensemble's
// 12 members, or 8 for each channel, over which the misses of a closed form average out.
constexpr double kSamplesOfEnsemble = 12;
constexpr double kSamplesPerChannel = 8;

// Tiles have 4, 16, 64 and so on rows. Any run of wrong rows then fills half of one that is at
// least a quarter as long.
constexpr int64_t kTileGrowth = 4;

// A group has this much room, in natural logarithms of a probability.
double surprise(double groups) {
  return std::log(std::max(groups, 1.0) / kFalseAlarmChance);
}

// The length of N standard Gaussians passes √N + r with a chance below exp(−r²/2).
double gaussian_reach(double groups) {
  return std::sqrt(2 * surprise(groups));
}

// Student's t with ν degrees of freedom passes r with a chance below (1 + r²/ν)^(−ν/2).
double student_reach(double groups, double samples) {
  return std::sqrt(samples * std::expm1(2 * surprise(groups) / samples));
}

// Rows that are graded together, each with the same weight.
struct Pool {
  double squares = 0;
  double rows = 0;
  double independent = 0;

  void add(const Pool& other) {
    squares += other.squares;
    rows += other.rows;
    independent += other.independent;
  }
};

// Remembers numbers, in a table that never grows.
class SeenBefore {
 public:
  explicit SeenBefore(size_t most) : slots_(std::bit_ceil(2 * most + 1)) {}

  // The last bits of a sum depend on the order of its terms.
  bool check_and_add(double positive) {
    const uint64_t key = (std::bit_cast<uint64_t>(positive) >> 12) + 1;
    size_t slot = mix(0, key) & (slots_.size() - 1);
    while (slots_[slot] != 0 && slots_[slot] != key) {
      slot = (slot + 1) & (slots_.size() - 1);
    }
    return std::exchange(slots_[slot], key) == key;
  }

 private:
  std::vector<uint64_t> slots_;
};

// An output is a list of heads, each with `length_` rows. Other leading axes count as heads too.
class LocalGrader {
 public:
  LocalGrader(const TensorSpec& spec, const ScoredOutput& scored, const Independence& independence)
      : spec_(spec),
        scored_(scored),
        independence_(independence),
        row_axis_(static_cast<int>(spec.shape.size()) - 2),
        length_(row_axis_ < 0 ? 1 : spec.shape[row_axis_]),
        heads_(std::ssize(scored.rows) / length_),
        // Tiles, positions and heads together are fewer than three times the rows.
        groups_(static_cast<double>(4 * scored.rows.size() + scored.channels.size())),
        reach_(gaussian_reach(groups_)),
        seen_(scored.rows.size()) {
    const auto graded = std::ranges::count_if(scored.rows, &SquareSum::count);
    share_of_independence_ = std::min(1.0, independence.rows / static_cast<double>(graded));
  }

  void run() {
    std::vector<Pool> heads(heads_);
    std::vector<Pool> positions(length_);
    std::vector<Pool> rows;
    for (int64_t head = 0; head < heads_; ++head) {
      rows.assign(length_, {});
      for (int64_t row = 0; row < length_; ++row) {
        grade_alone(scored_.rows[head * length_ + row], [&] { return place_of(head, row, 1); });
        rows[row] = pool_of(head * length_ + row);
        positions[row].add(rows[row]);
      }
      heads[head] = grade_tiles(rows, head);
    }
    if (heads_ > 1) {
      grade_tiles(positions, kAllHeads);
      grade_leading_axes(heads);
    }
    // One rounding, such as that of a weight, can reach every row of a channel.
    for (int64_t channel = 0; channel < std::ssize(scored_.channels); ++channel) {
      grade_alone(scored_.channels[channel], [&] { return along(row_axis_ + 1, channel); });
    }
  }

  LocalGrade worst;
  Place worst_place;

 private:
  static constexpr int64_t kAllHeads = -1;

  Place along(int axis, int64_t index) const {
    Place place = whole_of(spec_);
    if (axis >= 0) {
      place[axis] = {{index, index + 1}};
    }
    return place;
  }

  Place place_of(int64_t head, int64_t first_row, int64_t rows) const {
    Place place = whole_of(spec_);
    for (int axis = row_axis_ - 1; axis >= 0 && head != kAllHeads; --axis) {
      const int64_t index = head % spec_.shape[axis];
      place[axis] = {{index, index + 1}};
      head /= spec_.shape[axis];
    }
    if (row_axis_ >= 0) {
      place[row_axis_] = {{first_row, std::min(first_row + rows, length_)}};
    }
    return place;
  }

  // Whether a mean square can be the worst so far under this limit.
  bool may_lead(double mean_square, double limit) const {
    return mean_square > reference::square(limit * worst.grade / worst.limit);
  }

  void consider(double mean_square, double limit, const auto& place) {
    if (may_lead(mean_square, limit)) {
      worst = {"", std::sqrt(mean_square), limit};
      worst_place = place();
    }
  }

  // All errors of a row may come from one rounding, so it counts as one sample.
  void grade_alone(const SquareSum& squares, const auto& place) {
    if (squares.count > 0 && may_lead(squares.mean(), reach_)) {
      const double samples = independence_.rough_sigma
                                 ? kSamplesOfEnsemble
                                 : kSamplesPerChannel * static_cast<double>(squares.count);
      consider(squares.mean(), student_reach(groups_, samples), place);
    }
  }

  void grade_pool(const Pool& pool, bool spans_heads, const auto& place) {
    if (pool.rows > 0 && may_lead(pool.squares / pool.rows, kGradeLimit)) {
      const double rows = std::min(pool.independent / (spans_heads ? independence_.head_copies : 1),
                                   pool.rows * share_of_independence_);
      consider(pool.squares / pool.rows, local_grade_limit(rows, groups_), place);
    }
  }

  // A copy of an earlier row, even with other signs or in another order, is no new evidence. A row
  // beyond a Gaussian's reach is left to its own test, which allows for a poor estimate.
  Pool pool_of(int64_t row) {
    const SquareSum& squares = scored_.rows[row];
    const bool repeated = !independence_.repeated_rows.empty() && independence_.repeated_rows[row];
    if (squares.count == 0 || repeated || (squares.sum > 0 && seen_.check_and_add(squares.sum))) {
      return {};
    }
    return {std::min(squares.mean(), reference::square(reach_)), 1, 1};
  }

  // Grades ever longer tiles, and returns the last, which has all the rows.
  Pool grade_tiles(std::vector<Pool>& tiles, int64_t head) {
    const double most =
        independence_.rows_per_head * static_cast<double>(head == kAllHeads ? heads_ : 1);
    for (int64_t rows = 1;; rows *= kTileGrowth) {
      for (int64_t i = 0; i < std::ssize(tiles) && (rows > 1 || head == kAllHeads); ++i) {
        tiles[i].independent = std::min(tiles[i].independent, most);
        grade_pool(tiles[i], head == kAllHeads, [&] { return place_of(head, i * rows, rows); });
      }
      if (tiles.size() == 1) {
        return tiles[0];
      }
      for (int64_t i = 1; i < std::ssize(tiles); ++i) {
        const Pool tile = std::exchange(tiles[i], {});
        tiles[i / kTileGrowth].add(tile);
      }
      tiles.resize((tiles.size() + kTileGrowth - 1) / kTileGrowth);
    }
  }

  // Each batch item, and each head over all batch items.
  void grade_leading_axes(const std::vector<Pool>& heads) {
    int64_t stride = 1;
    for (int axis = row_axis_ - 1; axis >= 0; stride *= spec_.shape[axis--]) {
      std::vector<Pool> pools(spec_.shape[axis]);
      for (int64_t head = 0; head < heads_; ++head) {
        pools[head / stride % spec_.shape[axis]].add(heads[head]);
      }
      for (int64_t index = 0; index < std::ssize(pools); ++index) {
        grade_pool(pools[index], /*spans_heads=*/true, [&] { return along(axis, index); });
      }
    }
  }

  const TensorSpec& spec_;
  const ScoredOutput& scored_;
  const Independence& independence_;
  int row_axis_;
  int64_t length_;
  int64_t heads_;
  double groups_;
  double reach_;
  double share_of_independence_ = 1;
  SeenBefore seen_;
};

// Where most rows err more than expected, the estimate is low for all, and the overall grade
// decides. A part then has to stand out from the rest.
double median_row_grade(const ScoredOutput& scored) {
  std::vector<double> means;
  for (const SquareSum& row : scored.rows) {
    if (row.count > 0) {
      means.push_back(row.mean());
    }
  }
  const auto middle = means.begin() + (std::ssize(means) - 1) / 2;
  std::ranges::nth_element(means, middle);
  return std::min(std::sqrt(*middle), kGradeLimit);
}

std::vector<double> sizes_by_head(const Tensor& expected) {
  if (expected.rank() < 3 || expected.size() == 0) {
    return {};
  }
  const int64_t per_head = expected.dim(-2) * expected.dim(-1);
  const auto* values = reinterpret_cast<const double*>(expected.data());
  std::vector<double> sums;
  for (int64_t first = 0; first < expected.size(); first += per_head) {
    sums.push_back(std::transform_reduce(values + first, values + first + per_head, 0.0,
                                         std::plus(), [](double x) { return std::abs(x); }));
  }
  return sums;
}

// The most heads that have one answer, up to signs, order and a power of two.
double most_head_copies(const std::vector<double>& head_sizes) {
  // Far above the error of a sum in f64, and far below the gap between unrelated heads.
  constexpr double kSameSum = 1e-9;
  std::vector<double> sums;
  for (const double sum : head_sizes) {
    if (std::isnormal(sum)) {
      sums.push_back(std::scalbn(sum, -std::ilogb(sum)));
    }
  }
  std::ranges::sort(sums);
  double most = 1;
  double copies = 1;
  for (size_t i = 1; i < sums.size(); ++i) {
    copies = sums[i] - sums[i - 1] < kSameSum ? copies + 1 : 1;
    most = std::max(most, copies);
  }
  return most;
}

}  // namespace

Independence independence_of(reference::Expectation& expectation, const TensorSpec& output,
                             const Contract& contract) {
  const double rows = expectation.allowances(contract).outputs.at(output.name).independent_rows;
  return independence_of(output, contract.for_storage(expectation.problem().storage), rows,
                         sizes_by_head(expectation.outputs().at(output.name)),
                         /*sampled=*/expectation.budget_kind() == "ensemble");
}

Independence independence_of(const TensorSpec& output, const Precision& precision,
                             double independent_rows, const std::vector<double>& head_sizes,
                             bool sampled) {
  // A rounded key or value is wrong in the same way for every query. Eager code may scale k.
  const bool rounds_keys = rounds_stored_inputs(precision) ||
                           precision[Role::intermediate].unit > precision[Role::accumulator].unit;
  // So is a layer's rounded state, whose share in a tile an ensemble measures only roughly.
  return {
      .rows = independent_rows,
      .rows_per_head = rounds_keys || sampled ? static_cast<double>(output.row_width()) : INFINITY,
      .head_copies = most_head_copies(head_sizes),
      .rough_sigma = sampled || precision.flushes_f16};
}

double local_grade_limit(double rows, double groups) {
  return std::max(kGradeLimit,
                  kSigmaSlack + gaussian_reach(groups) / std::sqrt(std::max(rows, 1.0)));
}

std::optional<GradedGroup> worst_local_grade(const Problem& problem, const TensorSpec& output,
                                             const ScoredOutput& scored,
                                             const Independence& independence) {
  if (!scored.score.grade) {
    return std::nullopt;
  }
  LocalGrader grader(output, scored, independence);
  grader.run();
  if (grader.worst.grade == 0) {
    return std::nullopt;
  }
  grader.worst.group = describe_place(problem, output, grader.worst_place);
  grader.worst.limit *= std::max(1.0, median_row_grade(scored));
  return GradedGroup{grader.worst, grader.worst_place};
}

}  // namespace attncheck
