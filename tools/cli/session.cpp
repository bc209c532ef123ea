#include "tools/cli/session.h"

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>

#include "core/atomic_file.h"
#include "reports/json.h"
#include "reports/terminal.h"

namespace attncheck::cli {
namespace {

constexpr const char* kClearLine = "\r\033[K";
// Often enough to look alive, and a quick run shows nothing.
constexpr std::chrono::milliseconds kRedrawEvery(200);

std::atomic<bool> interrupted = false;

void on_interrupt(int /*signal*/) {
  interrupted = true;
}

}  // namespace

Session::Session(const Options& options)
    : report_file_(options.report),
      report_{.command = options.command, .arguments = options.arguments} {
  if (!report_file_.empty()) {
    require_writable(report_file_);
  }
}

const std::atomic<bool>* Session::watch_interrupts() {
  struct sigaction action = {};
  action.sa_handler = on_interrupt;
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  return &interrupted;
}

void Session::show_progress(int64_t done, int64_t planned) {
  const auto now = Clock::now();
  if (now - last_drawn_ < kRedrawEvery || isatty(STDERR_FILENO) == 0) {
    return;
  }
  last_drawn_ = now;
  fmt::print(stderr, "{}{} of {} cases, {:.0f} s", kClearLine, done, planned,
             std::chrono::duration<double>(now - start_).count());
}

int Session::finish() {
  if (last_drawn_ != start_) {
    fmt::print(stderr, kClearLine);
  }
  report_.seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  // The report first: a reader that closes the pipe early must not cost it.
  if (!report_file_.empty()) {
    write_report(report_file_, report_);
  }
  fmt::print("{}", to_terminal_text(report_));
  if (!report_file_.empty()) {
    fmt::print("report: {}\n", report_file_);
  }
  return exit_status(report_.verdict);
}

}  // namespace attncheck::cli
