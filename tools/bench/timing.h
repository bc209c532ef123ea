#pragma once

#include <vector>

#include "core/implementation.h"

namespace attncheck {

struct Timing {
  std::vector<double> seconds;  // each run, from the fastest up

  double median() const;
  // The interquartile range, as a share of the median.
  double spread() const;
};

// After one run to warm up, into the same outputs. A device's own clock counts where it has one.
// Returns how the first run that was not done ended, if any, and then leaves `timing` empty.
RunResult time_runs(const Implementation& implementation, const Problem& problem, int64_t repeats,
                    Timing& timing);

// The f32 multiply-adds from registers that all threads together reach, in operations per second.
double measure_peak();

// The most memory that this process has held.
int64_t peak_resident_bytes();

}  // namespace attncheck
