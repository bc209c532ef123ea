// What attncheck.watch holds of the C++ side: the judged calls, and their reports.
#pragma once

#include <string>
#include <utility>

#include "properties/watcher.h"
#include "reports/json.h"
#include "reports/views.h"
#include "reports/watch.h"
#include "tools/cli/inputs.h"
#include "tools/cli/session.h"

namespace attncheck::cli {

// It works on the caller's thread, with that thread's OpenMP settings, and changes none of them.
class WatchJob {
 public:
  // A report as text and as JSON.
  using Texts = std::pair<std::string, std::string>;

  WatchJob(const Options& options, const std::string& model)
      : session_(options), watcher_(model, options.failures) {
    // A misspelled contract is refused before the model runs.
    contract_for_results(options);
  }

  Watcher& watcher() { return watcher_; }

  Texts report_on(const WatchSummary& calls) {
    Report report = session_.report();
    report.watch = calls;
    decide_watch(report);
    return texts_of(report);
  }

  // On all calls so far.
  Texts report() {
    const bool has_finished = session_.report().watch.has_value();
    if (has_finished) {
      return texts_of(session_.report());
    }
    session_.stop_clock();
    return report_on(watcher_.summary());
  }

  // Stops the clock and writes the report's files. `exception` names any that cut the run short.
  void finish(const std::string& exception) {
    session_.stop_clock();
    Report& report = session_.report();
    report.watch = watcher_.summary();
    decide_watch(report);
    if (!exception.empty() && report.verdict != Verdict::fail) {
      report.verdict = Verdict::inconclusive;
      report.reason = "the run was cut short by " + exception;
    }
    session_.write_views();
  }

 private:
  static Texts texts_of(const Report& report) {
    return {as_utf8(to_terminal_text(report)), to_json_text(report)};
  }

  Session session_;
  Watcher watcher_;
};

}  // namespace attncheck::cli
