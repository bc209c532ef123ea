#include "tools/adapters/deadline.h"

#include <algorithm>

#include "tools/adapters/activity.h"

namespace attncheck::adapters {

double Patience::interval() const {
  // Enough looks to meet a compiler that comes and goes, as under an autotuner. Most calls end
  // before the first.
  constexpr double kLooks = 10;
  constexpr double kLongestInterval = 0.5;
  return std::min(seconds / kLooks, kLongestInterval);
}

void Deadline::note_compiling() {
  if (const double now = stopwatch_.seconds(); now < patience_.for_compiling) {
    start_ = now;
    excused_ = 0;
  }
}

bool Deadline::has_passed() {
  const double now = stopwatch_.seconds();
  if (now - last_look_ < patience_.interval()) {
    return false;
  }
  const Activity activity = process_ > 0 ? activity_of(process_) : Activity::idle;
  if (activity == Activity::compiling) {
    note_compiling();
  } else if (activity == Activity::busy) {
    excused_ = std::min(excused_ + now - last_look_, patience_.more_if_busy);
  }
  last_look_ = now;
  return now - start_ > patience_.seconds + excused_;
}

}  // namespace attncheck::adapters
