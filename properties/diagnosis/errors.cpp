#include "properties/diagnosis/errors.h"

#include <algorithm>
#include <cmath>

#include "judge/part.h"
#include "judge/score.h"

namespace attncheck {
namespace {

// About the limit for the grade of one row.
constexpr double kLoudRow = 7;
// Rounding does this to one element in 16,000.
constexpr double kLoudElement = 4;
constexpr double kLoudest = 10;

}  // namespace

double Level::grade() const {
  return graded == 0 ? 0 : std::sqrt(squares / static_cast<double>(graded));
}

void Level::add(const Level& other) {
  squares += other.squares;
  graded += other.graded;
  elements += other.elements;
  wrong += other.wrong;
}

Level level_between(const Level& outer, const Level& inner) {
  return {std::max(outer.squares - inner.squares, 0.0), outer.graded - inner.graded,
          outer.elements - inner.elements, outer.wrong - inner.wrong};
}

Errors::Errors(Expectation& expectation, const TensorMap& outputs, const std::string& name,
               const Contract& contract, const JudgeOptions& options)
    : spec_(expectation.problem().output_spec(name)),
      allowance_(expectation.allowances(contract).outputs.at(name)),
      got_(outputs.at(name).values()),
      expected_(reinterpret_cast<const double*>(expectation.outputs().at(name).data()),
                got_.size()),
      wrong_(got_.size()) {
  for (size_t axis = 0; axis < spec_.shape.size(); ++axis) {
    first_.push_back(expectation.problem().first_along(spec_.axes[axis]));
    judged_.push_back({first_[axis], first_[axis] + spec_.shape[axis]});
  }
  if (const auto filter = row_filter(expectation.problem(), spec_, options.rows)) {
    judged_[filter->axis] = filter->range;
  }
  for (size_t i = 0; i < got_.size(); ++i) {
    wrong_[i] = error_share(got_[i], expected_[i], allowance_.budget[i]) > 1;
  }
  for (const auto& [i, other] : allowance_.other_branches) {
    wrong_[i] = wrong_[i] && error_share(got_[i], other.value, other.budget) > 1;
  }
  if (options.grading != Grading::off) {
    mark_loud_rows();
  }
}

void Errors::mark_loud_rows() {
  const int64_t width = spec_.row_width();
  for (int64_t row = 0; row < std::ssize(got_); row += width) {
    double squares = 0;
    for (int64_t i = row; i < row + width; ++i) {
      squares += std::pow(deviation(i), 2);
    }
    if (squares > kLoudRow * kLoudRow * static_cast<double>(width)) {
      for (int64_t i = row; i < row + width; ++i) {
        wrong_[i] = wrong_[i] || deviation(i) > kLoudElement;
      }
    }
  }
}

double Errors::deviation(int64_t position) const {
  const double ratio = std::abs(got_[position] - expected_[position]) / allowance_.sigma[position];
  return std::isfinite(ratio) && !allowance_.other_branches.contains(position) ? ratio : 0;
}

Level Errors::level_at(int64_t position) const {
  const double capped = wrong_[position] ? kLoudest : std::min(deviation(position), kLoudest);
  const bool is_graded = wrong_[position] || allowance_.sigma[position] > 0;
  return {capped * capped, is_graded ? 1 : 0, 1, wrong_[position] ? 1 : 0};
}

void Errors::visit(const Place& place,
                   const std::function<void(int64_t, const Shape&)>& element) const {
  Shape index(spec_.shape.size());
  const auto descend = [&](const auto& self, size_t axis, int64_t position) -> void {
    if (axis == index.size()) {
      element(position, index);
      return;
    }
    for (const Range& run : place[axis]) {
      const int64_t end = std::min(run.end, judged_[axis].end);
      for (index[axis] = std::max(run.begin, judged_[axis].begin); index[axis] < end;
           ++index[axis]) {
        self(self, axis + 1, position * spec_.shape[axis] + index[axis] - first_[axis]);
      }
    }
  };
  descend(descend, 0, 0);
}

Level Errors::level(const Place& place) const {
  Level total;
  visit(place, [&](int64_t position, const Shape&) { total.add(level_at(position)); });
  return total;
}

std::vector<Level> Errors::profile(size_t axis, const Place& place) const {
  std::vector<Level> levels(judged_[axis].end);
  visit(place,
        [&](int64_t position, const Shape& index) { levels[index[axis]].add(level_at(position)); });
  return levels;
}

std::vector<int64_t> Errors::positions(const Place& place) const {
  std::vector<int64_t> all;
  visit(place, [&](int64_t position, const Shape&) { all.push_back(position); });
  return all;
}

Shape Errors::index_of(int64_t position) const {
  Shape index = unravel(position, spec_.shape);
  std::ranges::transform(index, first_, index.begin(), std::plus());
  return index;
}

int64_t Errors::worst_position(const Place& place) const {
  std::pair<bool, double> worst = {false, -1};
  int64_t found = 0;
  visit(place, [&](int64_t position, const Shape&) {
    const std::pair<bool, double> here = {wrong_[position], deviation(position)};
    if (here > worst) {
      worst = here;
      found = position;
    }
  });
  return found;
}

}  // namespace attncheck
