// What a kernel's processes are doing at this moment, as far as /proc shows.
#pragma once

#include <sys/types.h>

namespace attncheck::adapters {

// From the least to the most reason to wait.
enum class Activity {
  idle,
  busy,       // a compiler in the process, a slow kernel and a spin-wait all look like this
  compiling,  // one of them is a compiler
};

// Of a process and its descendants, without this program.
Activity activity_of(pid_t root);

}  // namespace attncheck::adapters
