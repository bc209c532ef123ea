// Verdicts from the GPU oracle, for as long as it is wanted, covers the case and works.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "judge/judge.h"
#include "judge/score.h"
#include "reference/gpu/venue.h"

namespace attncheck {

namespace reference::gpu {
class Oracle;
}

using reference::gpu::Venue;

struct GpuVerdict {
  Judgement judgement;
  // These are of `out`, under the contract that was asked for.
  Histogram shares;
  std::vector<WatchedHead> heads;  // by their budgets alone
  // The query head of the problem in which a failure is plainest.
  int64_t worst_head = 0;
};

// Once a method gives nothing, the CPU has to do that and all later work, and the venue's stand-ins
// are filled.
class GpuJudge {
 public:
  GpuJudge(Problem problem, Venue venue);
  ~GpuJudge();

  std::optional<GpuVerdict> judge(const TensorMap& got, const Contract& contract,
                                  const JudgeOptions& options);
  // Without its position.
  std::optional<Gap> gap(const std::string& output, const Tensor& a, const Contract& of_a,
                         const Tensor& b, const Contract& of_b);

  // For a diagnosis.
  void bring_to_host() const { venue_.mirrors.bring_to_host(); }

  // Who has judged, and why not the GPU if that was wanted. `cpu` is called only if it has judged.
  std::string describe_oracle(const std::function<std::string()>& cpu) const;

 private:
  bool try_on_gpu(const std::function<void(reference::gpu::Oracle&)>& work);

  Problem problem_;
  Venue venue_;
  std::unique_ptr<reference::gpu::Oracle> oracle_;
  std::string obstacle_ = venue_.obstacle;
  bool has_judged_ = false;
};

}  // namespace attncheck
