#include "tools/cli/session.h"

#include <fmt/core.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <set>

#include "core/atomic_file.h"
#include "core/error.h"
#include "golden/manifest.h"
#include "reports/json.h"
#include "reports/text.h"
#include "reports/views.h"

namespace attncheck::cli {
namespace {

constexpr const char* kClearLine = "\r\033[K";
// Often enough to look alive, and a quick run shows nothing.
constexpr std::chrono::milliseconds kRedrawEvery(200);

std::atomic<bool> interrupted = false;

void on_interrupt(int /*signal*/) {
  interrupted = true;
}

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) {
      return line.substr(line.find(": ") + 2);
    }
  }
  utsname system = {};
  uname(&system);
  return system.machine;
}

std::map<std::string, Names> selection_of(const Options& options) {
  std::map<std::string, Names> selection = {
      {"impl", options.implementations},
      {"variant", options.variants},
      {"property", options.properties},
      {"dtype", options.dtypes},
      {"precision", options.precision.empty() ? Names() : Names{options.precision}},
      {"param", options.params},
      {"dim", options.dims},
      {"without", options.without},
      {"always", options.always},
      {"model", options.model.empty() ? Names() : Names{options.model}},
      {"require", options.required},
      {"layout", options.layout},
      {"gradients", options.gradients ? Names{"true"} : Names()},
      {"large", options.large ? Names{"true"} : Names()},
      {"untrusted", options.untrusted ? Names{"true"} : Names()},
      {"cases", options.cases ? Names{std::to_string(*options.cases)} : Names()}};
  std::erase_if(selection, [](const auto& option) { return option.second.empty(); });
  for (auto& [option, values] : selection) {
    std::ranges::sort(values);
  }
  return selection;
}

}  // namespace

void refuse_overwriting_inputs(const Options& options, const std::string& target) {
  Names sources = {options.case_file, options.baseline, options.model};
  if (!options.golden_folder.empty()) {
    sources.push_back(options.golden_folder + "/" + golden::kManifestName);
  }
  for (const Names& more :
       {options.inputs, options.captured, options.outputs, options.saved_reports}) {
    sources.insert(sources.end(), more.begin(), more.end());
  }
  for (const std::string& source : sources) {
    std::error_code absent;
    if (std::filesystem::equivalent(source, target, absent) ||
        std::filesystem::equivalent(source.substr(source.find('=') + 1), target, absent)) {
      refuse("{} is an input, and would be overwritten", target);
    }
  }
}

Session::Session(const Options& options)
    : views_({{"report", options.report, to_json_text},
              {"JUnit", options.junit, to_junit_text},
              {"Markdown", options.markdown, to_markdown_text},
              {"HTML", options.html, to_html_text}}),
      report_{.command = options.command,
              .arguments = options.arguments,
              .seed = options.seed,
              .cpu = cpu_name(),
              .selection = selection_of(options)} {
  std::erase_if(views_, [](const View& view) { return view.file.empty(); });
  std::set<std::filesystem::path> files;
  for (const View& view : views_) {
    refuse_overwriting_inputs(options, view.file);
    require_writable(view.file);
    if (!files.insert(std::filesystem::absolute(view.file).lexically_normal()).second) {
      refuse("{} is named for two views of the report", view.file);
    }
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

void Session::clear_progress() const {
  if (last_drawn_ != start_) {
    fmt::print(stderr, kClearLine);
  }
}

int Session::finish() {
  clear_progress();
  stop_clock();
  return publish();
}

void Session::stop_clock() {
  report_.seconds = std::chrono::duration<double>(Clock::now() - start_).count();
}

void Session::write_views() const {
  for (const View& view : views_) {
    write_whole(view.file, [&](std::ostream& stream) { stream << view.render(report_); });
  }
}

int Session::publish() {
  // The files first: a reader that closes the pipe early must not cost them.
  try {
    write_views();
  } catch (const std::exception&) {
    // Nor may a disk that has filled up cost the summary.
    fmt::print("{}", to_terminal_text(report_));
    throw;
  }
  fmt::print("{}", to_terminal_text(report_));
  for (const View& view : views_) {
    fmt::print("{}: {}\n", view.name, printable(view.file));
  }
  return exit_status(report_.verdict);
}

}  // namespace attncheck::cli
