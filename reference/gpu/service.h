// The GPU oracle as a source of answers and budgets for many cases, such as the gate's, whose
// properties need them on the host.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "reference/expectation.h"
#include "reference/gpu/venue.h"

namespace attncheck::reference::gpu {

class Service {
 public:
  explicit Service(Venue venue);

  // Empty without a device. Several threads may call it, for as long as this lives.
  Delegate delegate();

  // Why the CPU had to take over, if it had to. After one failure, the GPU gets no further case.
  std::optional<std::string> setback() const;

 private:
  std::optional<Delegated> serve(const Problem& problem, const Contract& contract);

  Venue venue_;
  mutable std::mutex mutex_;
  std::optional<std::string> setback_;
};

}  // namespace attncheck::reference::gpu
