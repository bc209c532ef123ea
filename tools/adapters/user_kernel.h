// A kernel in another process, named by py:, lib:, worker: or exec:.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "core/implementation.h"
#include "core/layout.h"
#include "properties/checks/execution.h"
#include "properties/generators/dim_rules.h"
#include "tools/adapters/declaration.h"
#include "tools/adapters/time_limits.h"

namespace attncheck::adapters {

struct KernelOptions {
  std::string program;  // attncheck itself
  std::string python;   // empty for python3
  std::string device;   // empty for the kernel's own choice
  std::string arrays;   // empty for torch
  std::optional<double> timeout;
  Names layout;
  Params params;
  Names dims;
  // The presentations for a kernel that lists no arguments, as in Traits::asks_for.
  Names asks_for;
  // A case of each variant that is wanted. The kernel gets those that it fits, and is refused if it
  // fits none. Without examples it may be handed any variant.
  std::vector<Problem> examples;
  bool guess_variant = false;  // none was named, so a function has to fit one best
  bool gradients = false;      // check them, though the kernel does not say that it gives them
  bool timed = false;          // leave out the checks that would slow it down
  bool untrusted = false;      // a skip fails, and so does work that goes on after a call
  std::optional<int> caller;   // the socket of a process that is already waiting to be the worker
  int last_resort = 2;  // where to say that the caller has crashed, and cannot show the report
  const std::atomic<bool>* interrupted = nullptr;
};

class UserKernel : public IsolatedImplementation {
 public:
  // `replay_function` is as in Traits.
  UserKernel(const std::string& name, const Declaration& own, const KernelOptions& options,
             const std::string& replay_function = "");

  // With the options folded in.
  const Declaration& declaration() const { return declaration_; }

  RunResult run_turn(const Problem& problem, const TensorMap& outputs,
                     const std::optional<Turn>& turn) const final;
  // Whatever its declaration says of the layout, or against the case.
  RunResult run_in_layout(const Layout& layout, const Problem& problem, const TensorMap& outputs,
                          const std::optional<Turn>& turn) const;
  bool is_untrusted() const final { return untrusted_; }

 protected:
  // `inputs` and `outputs` are in the kernel's layout.
  virtual RunResult call(const Problem& problem, const TensorMap& inputs, const TensorMap& outputs,
                         const std::optional<Turn>& turn) const = 0;

  // Copies what the kernel returned into `outputs`, or says what is wrong with it.
  static RunResult deliver(const Problem& problem, const TensorMap& returned,
                           const TensorMap& outputs);

  static RunResult failure(const std::string& kind, const std::string& message,
                           const std::string& printed = "");
  static RunResult hang(double seconds, const std::string& printed);
  static RunResult skip(const std::string& reason);
  // A skip that is the kernel's own choice.
  RunResult declined(const std::string& reason) const;

  // A skip that rules out a pass: after a crash or a hang, the case cannot be run.
  static RunResult give_up(const std::string& reason);

  bool interrupted() const { return interrupted_ != nullptr && *interrupted_; }
  TimeLimits& time_limits() const { return time_limits_; }

 private:
  std::optional<std::string> objection(const Problem& problem) const;

  Declaration declaration_;
  DimRules dims_;
  Layout layout_;
  bool untrusted_;
  const std::atomic<bool>* interrupted_;
  mutable TimeLimits time_limits_;
};

using UserKernelPtr = std::shared_ptr<const UserKernel>;

bool names_user_kernel(std::string_view name);

// Refuses a kernel that cannot be loaded.
UserKernelPtr open_user_kernel(const std::string& name, const KernelOptions& options);

UserKernelPtr open_program(const std::string& name, const KernelOptions& options);
UserKernelPtr open_worker(const std::string& name, const KernelOptions& options);

// The environment entry under which glibc fills small allocations too. Its cache for each thread
// would hand them out as they are.
std::string without_malloc_cache();

// What a kernel said, at a bounded length, without colours, and with further lines indented.
std::string excerpt(std::string_view text);

}  // namespace attncheck::adapters
