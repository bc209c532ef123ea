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

}  // namespace

TimeLimits::TimeLimits(std::optional<double> timeout)
    : timeout_(timeout.value_or(kDefaultTimeout)),
      extra_(std::max(kExtraTimeouts * timeout_, kLeastExtra)) {}

double TimeLimits::for_loading() const {
  return std::max((1 + kExtraTimeouts) * timeout_, kLeastLoadTime);
}

double TimeLimits::for_call(const Problem& problem) const {
  const std::lock_guard lock(mutex_);
  const Shape& out = problem.output_specs[0].shape;
  const bool has_large_grid =
      element_count(out) / problem.output_specs[0].row_width() > kLargestGrid;
  const bool is_answered = answered_.contains({problem.variant, problem.storage});
  // A kernel that loops over items in Python is slow on a large grid, and has not hung.
  return timeout_ + (is_answered && !has_large_grid ? 0 : extra_);
}

void TimeLimits::note_answer(const Problem& problem, double seconds) {
  const std::lock_guard lock(mutex_);
  // An empty case may return before anything is compiled.
  const bool has_work = std::ranges::all_of(
      problem.inputs, [](const auto& input) { return input.second.size() > 0; });
  if (has_work && answered_.insert({problem.variant, problem.storage}).second) {
    longest_first_call_ = std::max(longest_first_call_, seconds);
  }
}

void TimeLimits::note_hang() {
  const std::lock_guard lock(mutex_);
  // A kernel that hangs gets only the extra that it has been seen to need, twice over.
  extra_ = std::min(extra_, 2 * longest_first_call_);
}

void TimeLimits::note_restart() {
  const std::lock_guard lock(mutex_);
  answered_.clear();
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
