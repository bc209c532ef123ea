// One life of a worker: from its start, through its calls, to its end or its loss.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <atomic>
#include <optional>

#include "core/tensor.h"
#include "tools/adapters/child.h"

namespace attncheck::adapters {

// The worker gave no answer, and is of no further use.
struct WorkerLost {
  enum class Cause { ended, timed_out, interrupted };

  Cause cause;
  std::string how = {};  // it ended
};

class Connection {
 public:
  Connection(Launch launch, const Janitor& janitor, const std::atomic<bool>* interrupted);
  // To a process that is not ours to start or end.
  Connection(Descriptor socket, const std::atomic<bool>* interrupted);

  // Throws WorkerLost.
  Message ask(const std::string& header, const Pages& payload, double seconds);

  // Lets it run its exit handlers, which may remove files of its own.
  void close();

  void echo();
  std::string take_output() { return child_ ? child_->take_output() : ""; }

 private:
  Descriptor socket_;
  std::optional<Child> child_;
  const std::atomic<bool>* interrupted_;
};

// The row-major tensors that a reply lists, each by its name, dtype, shape and first byte.
TensorMap tensors_in(const nlohmann::json& entries, const Pages& payload);

}  // namespace attncheck::adapters
