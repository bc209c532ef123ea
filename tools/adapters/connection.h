// One life of a worker: from its start, through its calls, to its end or its loss.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <atomic>
#include <optional>

#include "core/tensor.h"
#include "tools/adapters/child.h"
#include "tools/adapters/deadline.h"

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

  // Throws WorkerLost. A process that is not ours is first asked to stop a call that hangs.
  Message ask(const std::string& header, const Pages& payload, const Patience& patience);

  // The number of a process that is not ours, so that it can be watched too.
  void recognize(pid_t pid) { pid_ = child_ ? pid_ : pid; }

  // Lets it run its exit handlers, which may remove files of its own.
  void close();

  void echo();
  std::string take_output() { return child_ ? child_->take_output() : ""; }

 private:
  // Returns false if the deadline passes first.
  bool wait_for(short events, Deadline& deadline);

  Descriptor socket_;
  std::optional<Child> child_;
  pid_t pid_ = 0;
  const std::atomic<bool>* interrupted_;
};

// The row-major tensors that a reply lists, each by its name, dtype, shape and first byte.
TensorMap tensors_in(const nlohmann::json& entries, const Pages& payload);

}  // namespace attncheck::adapters
