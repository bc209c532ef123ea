// A process that runs the user's code. It has a process group of its own, so Ctrl-C does not look
// like a crash of it, and whatever it starts ends with it.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "core/names.h"
#include "tools/adapters/channel.h"

namespace attncheck::adapters {

class Janitor;

// How late a time-out, Ctrl-C or the end of a process may be noticed.
inline constexpr int kPollMilliseconds = 20;

struct Launch {
  Names command;
  Names environment = {};             // NAME=VALUE, beside those of this process
  std::vector<int> descriptors = {};  // they become 3, 4 and so on
};

// Splits a command into words as a shell does, but runs nothing. A file's path is one word.
Names command_words(const std::string& command);

// With `output` as standard output and error, or none for -1. Refuses what cannot be started.
pid_t spawn(const Launch& launch, int output);

// How a process ended.
struct Ending {
  bool by_signal;
  int code;

  // "it crashed with signal 11 (Segmentation fault)"
  std::string describe() const;
};

class Child {
 public:
  Child(const Launch& launch, const Janitor& janitor);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }

  // Waits a moment for the events on a descriptor, or with -1 just for the end of the process.
  // Returns whether they came.
  bool poll(int descriptor = -1, short events = 0);

  std::optional<Ending> ending() const;
  std::optional<Ending> ending_within(double seconds);

  // From now on, what it prints also goes to standard error.
  void echo() { echoes_ = true; }
  // The end of what it has printed since the last call.
  std::string take_output();

 private:
  void read_output();

  const Janitor& janitor_;
  Descriptor output_;
  pid_t pid_;
  bool echoes_ = false;
  std::string tail_;
};

}  // namespace attncheck::adapters
