// The attention calls of a running model, judged one by one. It keeps none of their tensors.
#pragma once

#include <filesystem>
#include <string>

#include "core/contract.h"
#include "core/problem.h"
#include "judge/gpu_judge.h"
#include "reports/report.h"

namespace attncheck {

struct CallSite {
  std::string module;
  std::string implementation;
  Names hints;  // what the caller noticed that could explain a failure
};

// Each method returns the summary of its one call.
class Watcher {
 public:
  // Wrong calls are saved in `folder`.
  Watcher(const std::string& model, std::filesystem::path folder);

  // Refuses an `out` that does not fit the problem, and then counts no call.
  WatchSummary judge_call(const CallSite& site, const Problem& problem, const Tensor& out,
                          const Contract& contract, const Venue& venue = {});

  // A call that could not be interpreted.
  WatchSummary list_call(const CallSite& site, const std::string& reason);

  const WatchSummary& summary() const { return summary_; }

 private:
  void explain(WrongCall& wrong, const Problem& problem, const TensorMap& result,
               const Contract& contract, const Venue& venue) const;
  WatchSummary counted(WatchSummary call);

  std::filesystem::path folder_;
  WatchSummary summary_;
  int64_t calls_ = 0;
};

}  // namespace attncheck
