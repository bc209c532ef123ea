#include "reports/report.h"

namespace attncheck {

std::string version() {
  return ATTNCHECK_VERSION;
}

std::string name_of(Verdict verdict) {
  constexpr const char* kNames[] = {"pass", "fail", "inconclusive"};
  return kNames[static_cast<size_t>(verdict)];
}

std::string name_of(Outcome outcome) {
  constexpr const char* kNames[] = {"pass",          "fail",         "finding", "skipped",
                                    "uninformative", "out_of_range", "suspect"};
  return kNames[static_cast<size_t>(outcome)];
}

int exit_status(Verdict verdict) {
  return static_cast<int>(verdict);
}

int64_t Cell::count(Outcome outcome) const {
  return counts.contains(outcome) ? counts.at(outcome) : 0;
}

}  // namespace attncheck
