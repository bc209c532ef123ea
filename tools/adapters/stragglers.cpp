#include "tools/adapters/stragglers.h"

#include <algorithm>
#include <filesystem>
#include <thread>

namespace attncheck::adapters {
namespace {

// Time for a sleeping thread to wake, at a cost of two seconds in a default run.
constexpr std::chrono::milliseconds kNap(1);

std::set<std::string> thread_ids() {
  std::set<std::string> ids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
    ids.insert(entry.path().filename().string());
  }
  return ids;
}

}  // namespace

void Stragglers::before_call() {
  known_ = thread_ids();
}

void Stragglers::wait() {
  const auto deadline = std::chrono::steady_clock::now() + patience_;
  do {
    std::this_thread::sleep_for(kNap);
    if (std::ranges::includes(known_, thread_ids())) {
      return;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  patience_ /= 2;
}

}  // namespace attncheck::adapters
