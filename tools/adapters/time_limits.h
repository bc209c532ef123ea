// How long a call may take, and how much time a kernel's crashes and hangs have cost.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "core/problem.h"

namespace attncheck::adapters {

// Long enough for a kernel that compiles itself again for a new shape.
inline constexpr double kDefaultTimeout = 60;

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

class TimeLimits {
 public:
  explicit TimeLimits(std::optional<double> timeout);

  double for_loading() const;
  // With extra until a call in that variant and type has been answered, and for a large grid.
  double for_call(const Problem& problem) const;

  void note_answer(const Problem& problem, double seconds);
  void note_hang();
  void note_restart();
  void note_loss(const Problem& problem, double seconds);

  // Once crashes and hangs have taken too long, only cases smaller than theirs are still run.
  std::optional<std::string> reason_to_stop(const Problem& problem) const;

 private:
  using Key = std::pair<const Variant*, DType>;

  struct Losses {
    int count = 0;
    double seconds = 0;
    int64_t smallest = INT64_MAX;  // in input elements
  };

  mutable std::mutex mutex_;
  double timeout_;
  double extra_;
  double longest_first_call_ = 0;
  double lost_seconds_ = 0;
  std::set<Key> answered_;
  std::map<Key, Losses> losses_;
};

}  // namespace attncheck::adapters
