// Threads that a call starts, and that are still there when it returns.
#pragma once

#include <chrono>
#include <set>
#include <string>

namespace attncheck::adapters {

class Stragglers {
 public:
  void before_call();
  // Gives them, and the threads of a pool, time to do what they were left with.
  void wait();

 private:
  std::set<std::string> known_;
  // A pool's threads never end, so each wait in vain halves this.
  std::chrono::microseconds patience_ = std::chrono::seconds(1);
};

}  // namespace attncheck::adapters
