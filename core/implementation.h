// What the gate knows of a kernel, ours or the user's.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/contract.h"
#include "core/problem.h"

namespace attncheck {

struct RunResult {
  enum class Status { done, unsupported, failed };

  Status status = Status::done;
  std::string message;  // why it was unsupported, or how it failed
  Names omitted;        // outputs other than `out` that the kernel does not produce
  double seconds = 0;   // device time of the kernels, without copies; 0 when not measured
  std::string kind;     // of a failure, such as an exception's type; repeats are grouped by it
  // From a kernel in another process, whose memory the caller cannot watch.
  std::optional<std::string> changed_input;
  std::optional<std::string> stray_write;
  bool declared = false;  // that it is unsupported follows from what the kernel has declared
};

// What an implementation says about itself.
struct Traits {
  std::string name;
  std::string summary;
  Names variants;
  Contract contract = Contract::fused();  // unless --precision says otherwise
  bool keeps_promises = false;            // the optional promises fail the gate without --require
  std::string device = "cpu";
  std::optional<std::string> unavailable;  // why it cannot run on this machine
  // The optional tensors and parameters that it takes, if not all. Generators leave out the rest.
  std::optional<Names> arguments;
  // The variants whose gradients it gives. The gate sends it cases with `grad_out` for these.
  Names differentiates;
  Names replay_options;         // that `replay` needs beside its name
  std::string replay_function;  // its name in Python, if no command line can load it
  // The first tensor of each spelling of a presentation that it takes, and its specialties. It gets
  // no other.
  Names asks_for = {};
  // It is a user's program, which lists no arguments and may not know the later ones.
  bool needs_requests = false;
  // It gets codes and scales, as core/stored/stored.h describes, and not their values.
  bool takes_stored_types = false;
};

class Implementation {
 public:
  explicit Implementation(Traits traits) : traits_(std::move(traits)) {}
  virtual ~Implementation() = default;

  const Traits& traits() const { return traits_; }
  const std::string& name() const { return traits_.name; }

  // Fills `outputs`: contiguous host tensors that the caller owns, one per output spec, holding
  // garbage. Inputs may be strided and stay unchanged. That includes one which is updated in place:
  // its new contents go to the output of its name. Several threads may call this at once.
  virtual RunResult run(const Problem& problem, const TensorMap& outputs) const = 0;

 private:
  Traits traits_;
};

using ImplementationPtr = std::shared_ptr<const Implementation>;

// Thrown by a kernel to skip a case.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws Unsupported for a problem with a specialty that the implementation has not asked for.
void require_asked_for(const Traits& traits, const Problem& problem);

using Kernel = std::function<void(const Problem& problem, const TensorMap& outputs)>;
using KernelTable = std::map<std::string, Kernel, std::less<>>;

// An implementation in this process, from one kernel per variant. Sets `traits.variants` and
// `traits.differentiates`. For a problem with gradients, the kernel in `with_gradients` runs in its
// place, and fills every output. An exception from a kernel becomes a failed run.
ImplementationPtr make_implementation(Traits traits, KernelTable kernels,
                                      KernelTable with_gradients = {});

}  // namespace attncheck
