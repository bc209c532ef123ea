// The gate's options, checked and turned into a numbered list of cases.
#pragma once

#include <vector>

#include "properties/gate/gate.h"
#include "properties/gate/schedule.h"

namespace attncheck {

// The cases of one variant and type.
struct Batch {
  Schedule schedule;
  const Variant* variant;
  DType dtype;
  Limits limits;
  int64_t first;  // the number of its first case
  int64_t count;
  bool gradients;
};

class Plan {
 public:
  Plan(const std::vector<Candidate>& candidates, const GateOptions& options);

  int64_t size() const { return size_; }
  const std::vector<Batch>& batches() const { return batches_; }
  const Batch& batch_of(int64_t number) const;

  // Throws InputError where the limits rule out this case.
  Generated generate(int64_t number) const;

 private:
  void add_batches(const Variant& variant, const Limits& limits, const GateOptions& options,
                   bool gradients);

  std::vector<Batch> batches_;
  int64_t size_ = 0;
};

bool takes(const Candidate& candidate, const Batch& batch);

}  // namespace attncheck
