// What every judging command does around its work: the report, the clock, Ctrl-C and progress.
#pragma once

#include <atomic>
#include <chrono>

#include "reports/report.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

void refuse_overwriting_inputs(const Options& options, const std::string& target);

class Session {
 public:
  // Refuses at once a report that could not be written.
  explicit Session(const Options& options);

  Report& report() { return report_; }

  // From now on the first Ctrl-C or SIGTERM sets the flag, and a second one ends the program.
  static const std::atomic<bool>* watch_interrupts();

  // Draws only on a terminal.
  void show_progress(int64_t done, int64_t planned);
  void clear_progress() const;

  // Prints the report and writes the views that were asked for. Returns the exit status.
  int finish();
  // The same for a report that has its time already.
  int publish();

  // The steps of finish that print nothing.
  void stop_clock();
  void write_views() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct View {
    std::string name;
    std::string file;
    std::string (*render)(const Report&);
  };

  std::vector<View> views_;
  Report report_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
};

}  // namespace attncheck::cli
