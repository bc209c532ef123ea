// Kernels that share this process's CUDA context, which cannot be had anew.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/implementation.h"

namespace attncheck::cuda {

struct Context {
  std::mutex in_use;
  std::optional<std::string> why_lost;
};

// Runs one case at a time, because an illegal address would fail every case in flight. After a
// case that breaks the context or hangs, it skips all others.
ImplementationPtr in_one_context(ImplementationPtr kernels, std::shared_ptr<Context> context);

}  // namespace attncheck::cuda
