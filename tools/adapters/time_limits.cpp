#include "tools/adapters/time_limits.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/checks/large.h"

namespace attncheck::adapters {
namespace {

// A first call may compile: four minutes by default, and time for a small kernel however short the
// time-out is.
constexpr double kExtraTimeouts = 4;
constexpr double kLeastExtra = 20;
// Importing a large framework from a cold disk.
constexpr double kLeastLoadTime = 120;
// A compiler can hang too. This is twenty minutes by default, and two however short the time-out
// is.
constexpr double kTimeoutsForCompiling = 20;
constexpr double kLeastForCompiling = 120;
// Another shape may take longer to compile than any so far.
constexpr double kMarginOverLongest = 2;
// The verdict is settled by then, and hundreds of further hangs or restarts would take hours.
constexpr int kLossesBeforeStopping = 2;
constexpr double kLostSecondsBeforeStopping = 10;
// Past this in all, one loss in a variant and type is enough, and it is not shrunk.
constexpr double kMostLostSeconds = 60;

int64_t input_elements(const Problem& problem) {
  int64_t count = 0;
  for (const auto& [name, tensor] : problem.inputs) {
    count += tensor.size();
  }
  return count;
}

// Of all that a compiler may specialize on.
size_t shape_hash(const Problem& problem) {
  std::string text = problem.variant->name + problem.given.describe();
  for (const auto& [name, tensor] : problem.inputs) {
    text +=
        name + name_of(tensor.dtype()) + to_string(tensor.shape()) + to_string(tensor.strides());
  }
  return std::hash<std::string>()(text);
}

double for_compiling(double timeout) {
  return std::max(kTimeoutsForCompiling * timeout, kLeastForCompiling);
}

}  // namespace

TimeLimits::TimeLimits(std::optional<double> timeout)
    : timeout_(timeout.value_or(kDefaultTimeout)),
      extra_(std::max(kExtraTimeouts * timeout_, kLeastExtra)),
      more_if_busy_(kExtraTimeouts * timeout_) {}

TimeLimits::Pass TimeLimits::pass_of(const Problem& problem) {
  return {problem.variant, problem.storage, problem.has_gradients()};
}

Patience TimeLimits::for_loading() const {
  return {.seconds = std::max((1 + kExtraTimeouts) * timeout_, kLeastLoadTime),
          .for_compiling = for_compiling(timeout_)};
}

Patience TimeLimits::for_call(const Problem& problem) const {
  const std::lock_guard lock(mutex_);
  const Shape& out = problem.output_specs[0].shape;
  // A kernel that loops over items in Python is slow on a large grid, and has not hung.
  const bool has_large_grid =
      element_count(out) / problem.output_specs[0].row_width() > kLargestGrid;
  double extra = 0;
  if (has_large_grid || !answered_.contains(pass_of(problem))) {
    extra = extra_;
  } else if (!shapes_.contains(shape_hash(problem))) {
    extra = std::min(extra_, kMarginOverLongest * longest_call_);
  }
  return {.seconds = timeout_ + extra,
          .more_if_busy = std::max(0.0, more_if_busy_ - extra),
          .for_compiling = for_compiling(timeout_)};
}

void TimeLimits::note_answer(const Problem& problem, double seconds) {
  const std::lock_guard lock(mutex_);
  // An empty case may return before anything is compiled.
  const bool has_work = std::ranges::all_of(
      problem.inputs, [](const auto& input) { return input.second.size() > 0; });
  if (has_work) {
    answered_.insert(pass_of(problem));
  }
  shapes_.insert(shape_hash(problem));
  longest_call_ = std::max(longest_call_, seconds);
}

void TimeLimits::note_hang() {
  const std::lock_guard lock(mutex_);
  // A kernel that hangs gets only the extra that it has been seen to need.
  extra_ = std::min(extra_, kMarginOverLongest * longest_call_);
  more_if_busy_ = std::min(more_if_busy_, extra_);
}

void TimeLimits::note_restart() {
  const std::lock_guard lock(mutex_);
  answered_.clear();
  shapes_.clear();
}

void TimeLimits::note_loss(const Problem& problem, double seconds) {
  const std::lock_guard lock(mutex_);
  Losses& losses = losses_[{problem.variant, problem.storage}];
  ++losses.count;
  losses.seconds += seconds;
  losses.smallest = std::min(losses.smallest, input_elements(problem));
  lost_seconds_ += seconds;
}

std::optional<std::string> TimeLimits::reason_to_stop(const Problem& problem) const {
  const std::lock_guard lock(mutex_);
  const auto found = losses_.find({problem.variant, problem.storage});
  if (found == losses_.end()) {
    return std::nullopt;
  }
  const Losses& losses = found->second;
  const bool costly =
      losses.count >= kLossesBeforeStopping && losses.seconds >= kLostSecondsBeforeStopping;
  if (lost_seconds_ < kMostLostSeconds && (!costly || input_elements(problem) < losses.smallest)) {
    return std::nullopt;
  }
  return fmt::format("its crashes and hangs in {} {} had taken too long to go on",
                     name_of(problem.storage), problem.variant->name);
}

}  // namespace attncheck::adapters
