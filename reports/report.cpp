#include "reports/report.h"

#include <algorithm>

namespace attncheck {
namespace {

// Different symptoms with one diagnosis, or one smallest case, are one fault.
bool same_fault(const Failure& a, const Failure& b) {
  const bool same_diagnosis =
      !a.diagnosis.empty() && !b.diagnosis.empty() && a.diagnosis.back() == b.diagnosis.back();
  return a.implementation == b.implementation && a.variant == b.variant &&
         a.property == b.property && (same_diagnosis || a.smallest == b.smallest);
}

}  // namespace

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

size_t share_bin(double share) {
  // Unlike a search, this has no branch to mispredict. NaN is past every edge.
  size_t bin = 0;
  for (const double edge : kShareEdges) {
    bin += static_cast<size_t>(!(share <= edge));
  }
  return bin;
}

void add_share(Histogram& histogram, double share) {
  histogram.resize(kShareBins);
  ++histogram[share_bin(share)];
}

size_t looseness(const std::string& contract) {
  const Names ladder = {"strict", "fused", "tf32", "eager"};
  return std::ranges::find(ladder, contract) - ladder.begin() + (contract == "none" ? 1 : 0);
}

std::vector<Failure> distinct_faults(std::vector<Failure> failures) {
  std::ranges::stable_sort(failures, {},
                           [](const Failure& f) { return std::pair(!f.fails_gate, f.first_case); });
  std::vector<Failure> faults;
  for (const Failure& failure : failures) {
    const auto same =
        std::ranges::find_if(faults, [&](const Failure& f) { return same_fault(f, failure); });
    if (same == faults.end()) {
      faults.push_back(failure);
      continue;
    }
    same->count += failure.count;
    std::ranges::copy_if(
        failure.all_dtypes, std::back_inserter(same->all_dtypes),
        [&](const std::string& dtype) { return !contains(same->all_dtypes, dtype); });
  }
  return faults;
}

void Cell::add(const Cell& other) {
  for (const auto& [outcome, number] : other.counts) {
    counts[outcome] += number;
  }
  worst_share = std::max(worst_share, other.worst_share);
  worst_grade = std::max(worst_grade, other.worst_grade);
  if (other.tightest_contract &&
      (!tightest_contract || looseness(*other.tightest_contract) > looseness(*tightest_contract))) {
    tightest_contract = other.tightest_contract;
  }
  if (!other.skip_reason.empty() && (skip_reason.empty() || other.first_skip < first_skip)) {
    skip_reason = other.skip_reason;
    first_skip = other.first_skip;
  }
  shares.resize(std::max(shares.size(), other.shares.size()));
  for (size_t bin = 0; bin < other.shares.size(); ++bin) {
    shares[bin] += other.shares[bin];
  }
}

int64_t Cell::count(Outcome outcome) const {
  return counts.contains(outcome) ? counts.at(outcome) : 0;
}

}  // namespace attncheck
