// The GPU oracle for softmax and its gradients. docs/gpu-oracle.md describes it.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "reference/expectation.h"
#include "reference/gpu/solver.h"

namespace attncheck::reference::gpu {

// Its methods throw, and so belong inside attempt().
class Oracle {
 public:
  Oracle(Problem problem, Venue venue) : solver_(std::move(problem), std::move(venue)) {}

  const Solver& solver() const { return solver_; }
  const Problem& problem() const { return solver_.problem(); }

  // They stay on the device, and samples of them have been checked against the CPU oracle.
  std::shared_ptr<const Answers> answers(const Contract& contract);

  // All of them, for those who need each element on the host.
  Delegated download(const Contract& contract);

 private:
  Solver solver_;
  std::deque<std::shared_ptr<const Answers>> kept_;
};

}  // namespace attncheck::reference::gpu
