// What every judging command does around its work: the report, the clock, Ctrl-C and progress.
#pragma once

#include <atomic>
#include <chrono>

#include "reports/report.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

class Session {
 public:
  // Refuses at once a report that could not be written.
  explicit Session(const Options& options);

  Report& report() { return report_; }

  // From now on the first Ctrl-C or SIGTERM sets the flag, and a second one ends the program.
  static const std::atomic<bool>* watch_interrupts();

  // Draws only on a terminal.
  void show_progress(int64_t done, int64_t planned);

  // Prints the report and writes it. Returns the exit status.
  int finish();

 private:
  using Clock = std::chrono::steady_clock;

  std::string report_file_;
  Report report_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
};

}  // namespace attncheck::cli
