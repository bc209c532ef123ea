#include "properties/diagnosis/extent.h"

#include <algorithm>
#include <cmath>

#include "judge/local_grade.h"

namespace attncheck {
namespace {

// Along a shorter axis, each index is graded well enough alone.
constexpr int64_t kLongAxis = 32;

// More runs than this are no pattern that a reader could use.
constexpr size_t kMostRuns = 4;

Runs runs_of(const std::vector<bool>& marks) {
  Runs runs;
  for (int64_t index = 0; index < std::ssize(marks); ++index) {
    if (marks[index] && !runs.empty() && runs.back().end == index) {
      ++runs.back().end;
    } else if (marks[index]) {
      runs.push_back({index, index + 1});
    }
  }
  return runs;
}

void mark(Range run, std::vector<bool>& marks) {
  for (int64_t index = run.begin; index < std::min(run.end, std::ssize(marks)); ++index) {
    marks[index] = true;
  }
}

// The stretch in which the grades exceed those of rounding by the largest sum. The cap keeps two
// loud rows from joining across right ones.
Range loudest_stretch(const std::vector<Level>& levels) {
  constexpr double kThreshold = kCleanGrade * kCleanGrade;
  Range best = {0, 0};
  double best_sum = 0;
  int64_t begin = 0;
  double sum = 0;
  for (int64_t index = 0; index < std::ssize(levels); ++index) {
    sum += std::min(std::pow(levels[index].grade(), 2), 3 * kThreshold) - kThreshold;
    if (sum <= 0) {
      sum = 0;
      begin = index + 1;
    } else if (sum > best_sum) {
      best_sum = sum;
      best = {begin, index + 1};
    }
  }
  return best;
}

class Locator {
 public:
  Locator(const Errors& errors, const Place& whole, const Clues& clues)
      : errors_(errors), clues_(clues), whole_(whole), place_(whole) {}

  Place run() {
    for (size_t axis = 0; axis < place_.size(); ++axis) {
      narrow(axis);
    }
    // One wrong channel drowns among the others while rows are narrowed, and shows only now.
    for (size_t axis = 0; clues_.graded && axis < place_.size(); ++axis) {
      if (leaves_out_errors(axis)) {
        place_[axis] = whole_[axis];
        narrow(axis);
        place_[axis] = leaves_out_errors(axis) ? whole_[axis] : place_[axis];
      }
    }
    return place_;
  }

 private:
  void narrow(size_t axis) {
    const std::vector<Level> levels = errors_.profile(axis, place_);
    const std::vector<bool> marks = tidy(wrong_indices(axis, levels));
    Level rest;
    for (size_t index = 0; index < levels.size(); ++index) {
      rest.add(marks[index] ? Level() : levels[index]);
    }
    const Runs runs = runs_of(marks);
    const bool is_scatter = axis + 1 == place_.size() && runs.size() > kMostRuns;
    if (!runs.empty() && !is_scatter && rest.elements > 0 && rest.grade() <= kCleanGrade) {
      place_[axis] = runs;
    }
  }

  // Whether what this axis alone leaves out is more like the place than like the rest.
  bool leaves_out_errors(size_t axis) const {
    // Fewer elements can have a high grade by chance.
    constexpr int64_t kLeastElements = 16;
    // The heads of a correct kernel differ by up to this factor.
    constexpr double kMostUneven = 2.5;
    Place wider = place_;
    wider[axis] = whole_[axis];
    const Level inside = errors_.level(place_);
    const Level around = errors_.level(wider);
    const Level left_out = level_between(around, inside);
    if (left_out.graded < kLeastElements) {
      return false;
    }
    const Level rest = level_between(all_, around);
    const double midway =
        std::max(std::sqrt(inside.grade() * rest.grade()), kMostUneven * rest.grade());
    return left_out.grade() > (rest.squares > 0 ? std::min(midway, kCleanGrade) : kCleanGrade);
  }

  std::vector<bool> wrong_indices(size_t axis, const std::vector<Level>& levels) const {
    const auto width = static_cast<double>(errors_.spec().row_width());
    const auto groups = static_cast<double>(levels.size());
    std::vector<bool> marks;
    for (const Level& level : levels) {
      const double limit = local_grade_limit(static_cast<double>(level.graded) / width, groups);
      marks.push_back(level.wrong > 0 || (clues_.graded && level.grade() > limit));
    }
    if (clues_.graded && std::ssize(levels) >= kLongAxis) {
      // By chance, rounding gives shorter ones.
      constexpr int64_t kShortestStretch = 8;
      if (const Range stretch = loudest_stretch(levels); stretch.size() >= kShortestStretch) {
        mark(stretch, marks);
        return marks;
      }
    }
    const bool has_marks = std::ranges::count(marks, true) > 0;
    for (const Place& group : clues_.groups) {
      const Range run = group[axis].front();
      if (!has_marks || run.size() == 1) {
        mark(run, marks);
      }
    }
    return marks;
  }

  // A fault leaves some of its rows right by luck, so dense runs are joined, and reach the end if
  // they stop within a thirty-second of their length.
  static std::vector<bool> tidy(std::vector<bool> marks) {
    const Runs runs = runs_of(marks);
    if (runs.empty()) {
      return marks;
    }
    const Range hull = {runs.front().begin, runs.back().end};
    if (runs.size() > kMostRuns && 2 * std::ranges::count(marks, true) > hull.size() + 1) {
      mark(hull, marks);
    }
    if (const Range last = runs_of(marks).back();
        std::ssize(marks) - last.end <= last.size() / kLongAxis) {
      mark({last.end, std::ssize(marks)}, marks);
    }
    return marks;
  }

  const Errors& errors_;
  const Clues& clues_;
  const Place& whole_;
  Level all_ = errors_.level(whole_);
  Place place_;
};

}  // namespace

Place locate_errors(const Errors& errors, const Place& whole, const Clues& clues) {
  return Locator(errors, whole, clues).run();
}

}  // namespace attncheck
