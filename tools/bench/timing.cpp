#include "tools/bench/timing.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>

#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "optimized/simd/tiles/tiles.h"

namespace attncheck {
namespace {

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double quantile(const std::vector<double>& sorted, double share) {
  const double place = share * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  const size_t above = std::min(below + 1, sorted.size() - 1);
  return sorted[below] + (place - static_cast<double>(below)) * (sorted[above] - sorted[below]);
}

}  // namespace

double Timing::median() const {
  return quantile(seconds, 0.5);
}

double Timing::spread() const {
  return (quantile(seconds, 0.75) - quantile(seconds, 0.25)) / median();
}

RunResult time_runs(const Implementation& implementation, const Problem& problem, int64_t repeats,
                    Timing& timing) {
  const Problem presented = as_presented_to(implementation.traits(), problem);
  const TensorMap outputs = problem.allocate_outputs();
  std::vector<double> seconds;
  for (int64_t run = 0; run <= repeats; ++run) {
    RunResult result;
    const double wall = seconds_for([&] { result = implementation.run(presented, outputs); });
    if (result.status != RunResult::Status::done) {
      return result;
    }
    if (run > 0) {
      seconds.push_back(result.seconds > 0 ? result.seconds : wall);
    }
  }
  std::sort(seconds.begin(), seconds.end());
  timing.seconds = std::move(seconds);
  return {};
}

double measure_peak() {
  // Bursts of a few milliseconds, of which the best is unlikely to have been interrupted.
  constexpr int64_t kRounds = 2'000'000;
  constexpr int kBursts = 20;
  double best = 0;
  for (int burst = 0; burst < kBursts; ++burst) {
    std::atomic<double> operations = 0;
    const double seconds = seconds_for([&] {
      parallel_for(thread_count(),
                   [&](int64_t) { operations += simd::multiply_add_burst(kRounds); });
    });
    best = std::max(best, operations / seconds);
  }
  return best;
}

// getrusage would also count what the parent held when it started this program.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace attncheck
