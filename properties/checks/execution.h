// One guarded run of an implementation: it gets copies of the inputs and marked outputs, each
// between guard zones, so that nothing it does to memory goes unseen or reaches another run.
#pragma once

#include <optional>
#include <string>

#include "core/implementation.h"

namespace attncheck {

// Consecutive stride seeds, from a multiple of this, give each input each kind of view.
inline constexpr uint64_t kKindsOfView = 4;

// Repeated, it is a NaN in every floating type, with a payload that arithmetic does not make.
inline constexpr uint16_t kUnwrittenMark = 0xfff5;

struct Execution {
  RunResult result;
  TensorMap outputs;  // without the omitted ones
  double seconds = 0;
  std::optional<std::string> changed_input;
  std::optional<std::string> bad_write;  // an element left unwritten, or a write outside

  bool done() const { return result.status == RunResult::Status::done; }
};

// With `stride_seed`, the inputs are views with strides drawn from it. Otherwise contiguous.
Execution execute(const Implementation& implementation, const Problem& problem,
                  std::optional<uint64_t> stride_seed = {});

}  // namespace attncheck
