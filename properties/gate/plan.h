// The gate's options, checked and turned into a numbered list of cases.
#pragma once

#include <vector>

#include "properties/gate/case_list.h"
#include "properties/gate/gate.h"

namespace attncheck {

// The cases of one variant and type.
struct Batch {
  CaseList cases;
  const Variant* variant;
  DType dtype;
  Limits limits;
  int64_t first;  // the number of its first case
  int64_t count;
  bool gradients;
  std::vector<Topic> topics;  // that it ought to judge
};

class Plan {
 public:
  Plan(const std::vector<Candidate>& candidates, const GateOptions& options);

  int64_t size() const { return size_; }
  const std::vector<Batch>& batches() const { return batches_; }
  const Batch& batch_of(int64_t number) const;

  Recipe recipe(int64_t number) const;
  // Throws InputError where the limits rule out this case.
  Generated generate(int64_t number) const;

 private:
  void add_batches(const Variant& variant, const std::vector<Candidate>& candidates,
                   const Limits& limits, const GateOptions& options, bool gradients);
  void add_batches_within(const Variant& variant, const Limits& limits, const GateOptions& options,
                          bool gradients);
  void add_usual_batches(const Schedule& schedule, const Limits& limits,
                         const GateOptions& options);
  void add_quantizers_batches(const Schedule& schedule, Limits limits, const GateOptions& options);
  void add_batch(const CaseList& cases, const Schedule& schedule, DType dtype, const Limits& limits,
                 std::vector<Topic> topics);

  Names promises_;              // that some candidate is required to keep
  bool has_quantizer_ = false;  // some candidate may quantize inside
  std::vector<Batch> batches_;
  int64_t size_ = 0;
};

bool takes(const Candidate& candidate, const Batch& batch);

}  // namespace attncheck
