// How long a call may take, and how much time a kernel's crashes and hangs have cost.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "core/problem.h"
#include "tools/adapters/deadline.h"

namespace attncheck::adapters {

// Long enough for the largest case on a kernel that loops in Python.
inline constexpr double kDefaultTimeout = 60;

class TimeLimits {
 public:
  explicit TimeLimits(std::optional<double> timeout);

  Patience for_loading() const;
  // With extra for the first call of its kind, for a large grid and for a new shape.
  Patience for_call(const Problem& problem) const;

  void note_answer(const Problem& problem, double seconds);
  void note_hang();
  void note_restart();
  void note_loss(const Problem& problem, double seconds);

  // Once crashes and hangs have taken too long, only cases smaller than theirs are still run.
  std::optional<std::string> reason_to_stop(const Problem& problem) const;

 private:
  using Key = std::pair<const Variant*, DType>;
  using Pass = std::tuple<const Variant*, DType, bool>;  // true for a backward one

  static Pass pass_of(const Problem& problem);

  struct Losses {
    int count = 0;
    double seconds = 0;
    int64_t smallest = INT64_MAX;  // in input elements
  };

  mutable std::mutex mutex_;
  double timeout_;
  double extra_;
  double more_if_busy_;
  double longest_call_ = 0;
  double lost_seconds_ = 0;
  std::set<Pass> answered_;
  std::set<size_t> shapes_;  // their hashes
  std::map<Key, Losses> losses_;
};

}  // namespace attncheck::adapters
