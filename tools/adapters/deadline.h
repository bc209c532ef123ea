// When a call that has not answered becomes a hang.
#pragma once

#include <sys/types.h>

#include <chrono>

namespace attncheck::adapters {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

struct Patience {
  double seconds;
  double more_if_busy = 0;
  // Until this time, each sign of a compiler starts the other two afresh.
  double for_compiling = 0;

  // How often to look at the kernel.
  double interval() const;
};

class Deadline {
 public:
  // `process` runs the kernel. With 0, nothing is looked at.
  Deadline(const Patience& patience, pid_t process) : patience_(patience), process_(process) {}

  void note_compiling();
  // To be asked at short intervals.
  bool has_passed();

 private:
  Patience patience_;
  pid_t process_;
  Stopwatch stopwatch_;
  double last_look_ = 0;
  double start_ = 0;
  double excused_ = 0;  // since the start, for being busy
};

}  // namespace attncheck::adapters
