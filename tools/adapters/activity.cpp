#include "tools/adapters/activity.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace attncheck::adapters {
namespace {

// Of a process or a thread.
struct Task {
  pid_t id = 0;
  std::string name;
  char state = 0;
  pid_t parent = 0;
};

// Those that end meanwhile are left out.
std::vector<Task> tasks_in(const std::filesystem::path& folder) {
  std::vector<Task> tasks;
  std::error_code gone;
  for (std::filesystem::directory_iterator entry(folder, gone), end; !gone && entry != end;
       entry.increment(gone)) {
    const char first = entry->path().filename().string().front();
    std::string line;
    if (first < '0' || first > '9' || !std::getline(std::ifstream(entry->path() / "stat"), line)) {
      continue;
    }
    // As in "71 (a name) R 70 ...".
    const size_t open = line.find('(');
    const size_t close = line.rfind(')');
    if (open < close && close != std::string::npos) {
      Task& task = tasks.emplace_back();
      task.name = line.substr(open + 1, close - open - 1);
      std::istringstream(line) >> task.id;
      std::istringstream(line.substr(close + 1)) >> task.state >> task.parent;
    }
  }
  return tasks;
}

// Not make, ninja or cargo, which also stay while the program that they have built hangs.
bool is_compiler(const Task& process) {
  static constexpr std::string_view kNames[] = {
      "nvcc",  "cicc",    "ptxas", "cudafe++", "nvlink", "fatbinary", "tileiras", "hipcc",
      "cc",    "c++",     "gcc",   "g++",      "cc1",    "cc1plus",   "lto1",     "ld",
      "clang", "clang++", "llc",   "opt",      "ld.lld", "icpx",      "rustc"};
  // Without a version, as in clang-18.
  const std::string name = process.name.substr(0, process.name.find('-'));
  return process.state != 'Z' && std::ranges::count(kNames, name) > 0;
}

bool is_at_work(const Task& thread) {
  return thread.id != syscall(SYS_gettid) && (thread.state == 'R' || thread.state == 'D');
}

}  // namespace

Activity activity_of(pid_t root) {
  std::multimap<pid_t, Task> by_parent;
  for (const Task& process : tasks_in("/proc")) {
    by_parent.emplace(process.parent, process);
  }
  Activity activity = Activity::idle;
  for (std::vector<pid_t> left = {root}; !left.empty();) {
    const pid_t pid = left.back();
    left.pop_back();
    if (std::ranges::any_of(tasks_in("/proc/" + std::to_string(pid) + "/task"), is_at_work)) {
      activity = Activity::busy;
    }
    while (auto child = by_parent.extract(pid)) {
      if (is_compiler(child.mapped())) {
        return Activity::compiling;
      }
      // A Python process that serves its own function is our parent.
      if (child.mapped().id != getpid()) {
        left.push_back(child.mapped().id);
      }
    }
  }
  return activity;
}

}  // namespace attncheck::adapters
