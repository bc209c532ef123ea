// A small process that outlives this one just long enough to end its workers and remove its
// temporary folders. Destructors do that too, but they do not run after a signal.
#pragma once

#include <sys/types.h>

#include <mutex>
#include <string>

#include "tools/adapters/channel.h"

namespace attncheck::adapters {

// The first argument with which the program becomes a janitor.
inline constexpr const char* kJanitorFlag = "--janitor";

class Janitor {
 public:
  explicit Janitor(const std::string& program);
  Janitor(const Janitor&) = delete;
  Janitor& operator=(const Janitor&) = delete;
  ~Janitor();

  // An item is the number of a process group, or the absolute path of a folder.
  void watch(const std::string& item) const { tell("+" + item); }
  void forget(const std::string& item) const { tell("-" + item); }

 private:
  void tell(const std::string& line) const;

  mutable std::mutex mutex_;
  Descriptor socket_;
  pid_t pid_;
};

int janitor_main();

}  // namespace attncheck::adapters
