#include "optimized/cuda_host/shim.h"

#include <fmt/core.h>

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

namespace attncheck::cuda::host {

constinit thread_local Running running = {};

namespace {

using boost::context::fiber;

constexpr int kCopyBytes = 16;

// The largest kernel frame is about 2 KiB. A guard page lies beyond.
constexpr size_t kStackBytes = size_t{64} * 1024;

// Lends stacks to fibers, and keeps those that come back.
class Stacks {
 public:
  using Memory = boost::context::stack_context;

  Stacks() = default;
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks() {
    for (Memory& memory : all_) {
      allocator_.deallocate(memory);
    }
  }

  // As an allocator for a fiber.
  struct Lender {
    Stacks* stacks;

    Memory allocate() const { return stacks->lend(); }
    void deallocate(Memory& returned) const { stacks->free_.push_back(returned); }
  };

 private:
  Memory lend() {
    if (!free_.empty()) {
      const Memory memory = free_.back();
      free_.pop_back();
      return memory;
    }
    // The tops are staggered, or a warp's 32 frames would compete for the same cache sets. Boost
    // rounds a stack's top down to a multiple of 256.
    const size_t stagger = all_.size() % kLanes * 256;
    Memory memory = all_.emplace_back(allocator_.allocate());
    memory.sp = static_cast<char*>(memory.sp) - stagger;
    memory.size -= stagger;
    return memory;
  }

  boost::context::protected_fixedsize_stack allocator_{kStackBytes};
  std::vector<Memory> all_;
  std::vector<Memory> free_;
};

struct PendingCopy {
  void* to;
  const void* from;
};

struct Thread {
  fiber context;  // empty except while it waits
  std::vector<PendingCopy> copies;
};

struct Warp {
  int arrived = 0;
  WarpInstruction instruction = nullptr;
  std::array<void*, kLanes> operands;
};

struct Fault {
  const char* what = nullptr;
  const char* word;
  int64_t first;
  int64_t second;
  int thread;
};

// The threads that can run, as a double-ended queue.
class ReadyList {
 public:
  bool empty() const { return front_ == back_; }
  void clear() { front_ = back_; }
  void push_front(int thread) { slots_[--front_ % kMostThreads] = thread; }
  void push_back(int thread) { slots_[back_++ % kMostThreads] = thread; }
  int pop_front() { return slots_[front_++ % kMostThreads]; }

 private:
  std::array<int, kMostThreads> slots_;
  unsigned front_ = 0;
  unsigned back_ = 0;
};

// One per operating-system thread. It keeps its fibers from block to block.
class Scheduler {
 public:
  int64_t run(const BlockShape& shape, const std::function<void()>& body, int64_t work_limit);

  [[noreturn]] void stop(const Fault& fault) {
    fault_ = fault;
    switch_to(std::move(caller_), threads_[running.thread].context);
    __builtin_unreachable();
  }

  bool meet_block(bool vote) {
    votes_ = votes_ || vote;
    if (++at_barrier_ == shape_.threads) {
      at_barrier_ = 0;
      verdict_ = std::exchange(votes_, false);
      release_block();
    }
    yield();
    return verdict_;
  }

  void meet_warp(WarpInstruction instruction, void* operands) {
    const int first = running.thread / kLanes * kLanes;
    Warp& warp = warps_[running.thread / kLanes];
    if (warp.arrived > 0 && warp.instruction != instruction) {
      fault("the lanes of a warp are at different warp-wide instructions");
    }
    warp.instruction = instruction;
    warp.operands[running.thread - first] = operands;
    if (++warp.arrived == kLanes) {
      warp.arrived = 0;
      instruction(warp.operands.data());
      release_warp(first);
    }
    yield();
  }

  std::vector<PendingCopy>& copies() { return threads_[running.thread].copies; }

 private:
  [[noreturn]] void run_threads();

  // Whoever is resumed files the fiber that was left.
  void file(fiber&& left) { *leaving_ = std::move(left); }

  void switch_to(fiber&& next, fiber& leaving) {
    leaving_ = &leaving;
    file(std::move(next).resume());
  }

  void release_block() {
    for (int i = 0; i < shape_.threads; ++i) {
      ready_.push_back(shape_.schedule == Schedule::last_warp_first ? shape_.threads - 1 - i : i);
    }
  }

  void release_warp(int first) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (shape_.schedule == Schedule::in_turns) {
        ready_.push_back(first + lane);
      } else {
        const bool reversed = shape_.schedule == Schedule::last_warp_first;
        ready_.push_front(first + (reversed ? lane : kLanes - 1 - lane));
      }
    }
  }

  Thread& pick_next() {
    if (ready_.empty()) {
      fault("some threads wait at a barrier or a warp-wide instruction that others never reach");
    }
    running.thread = ready_.pop_front();
    return threads_[running.thread];
  }

  void resume(Thread& thread, fiber& leaving) {
    if (!thread.context) {
      start(thread);
    }
    switch_to(std::move(thread.context), leaving);
  }

  // A fiber costs more to make and to end than to keep.
  void start(Thread& thread) {
    if (idle_count_ > 0) {
      thread.context = std::move(idle_[--idle_count_]);
      return;
    }
    const auto enter = [this](fiber&& left) -> fiber {
      file(std::move(left));
      run_threads();
    };
    thread.context = fiber(std::allocator_arg, Stacks::Lender{&stacks_}, enter);
  }

  void count_switch() {
    if (running.noted_steps > 0) {
      fault("it waited or ended before finish_products()");
    }
    running.work += kSwitchWork;
    if (running.work > work_limit_) {
      stop({});
    }
  }

  void yield() {
    count_switch();
    Thread& self = threads_[running.thread];
    Thread& next = pick_next();
    if (&next != &self) {
      resume(next, self.context);
    }
  }

  // A switch takes about as long as this many checked accesses.
  static constexpr int kSwitchWork = 8;

  Stacks stacks_;
  std::array<fiber, kMostThreads> idle_;
  int idle_count_ = 0;
  BlockShape shape_{};
  const std::function<void()>* body_ = nullptr;
  int64_t work_limit_ = 0;
  fiber caller_;
  fiber* leaving_ = nullptr;
  Fault fault_{};
  ReadyList ready_;
  int finished_ = 0;
  int at_barrier_ = 0;
  bool votes_ = false;
  bool verdict_ = false;
  std::array<Thread, kMostThreads> threads_;
  std::array<Warp, kMostThreads / kLanes> warps_;
  alignas(kCopyBytes) std::array<std::byte, kMostSharedBytes> shared_;
};

constinit thread_local Scheduler* scheduler = nullptr;

// A thread that ends hands its fiber to the next one if that has not started, so a kernel whose
// threads never wait runs as a plain loop.
void Scheduler::run_threads() {
  while (true) {
    (*body_)();
    if (!copies().empty()) {
      fault("it ended without waiting for its asynchronous copies");
    }
    count_switch();
    fiber& next = ++finished_ == shape_.threads ? caller_ : pick_next().context;
    if (next) {
      switch_to(std::move(next), idle_[idle_count_++]);
    }
  }
}

int64_t Scheduler::run(const BlockShape& shape, const std::function<void()>& body,
                       int64_t work_limit) {
  shape_ = shape;
  body_ = &body;
  work_limit_ = work_limit;
  finished_ = 0;
  at_barrier_ = 0;
  votes_ = false;
  fault_ = {};
  std::memset(shared_.data(), kPoison, shape.shared_bytes);
  running = {.shared = shared_.data(), .shared_bytes = shape.shared_bytes};
  ready_.clear();
  release_block();
  resume(pick_next(), caller_);
  // This unwinds the threads of a block that was stopped. One that ran to its end leaves nothing.
  for (int thread = 0; thread < shape.threads && finished_ < shape.threads; ++thread) {
    threads_[thread].context = {};
    threads_[thread].copies.clear();
    warps_[thread / kLanes].arrived = 0;
  }
  if (fault_.what != nullptr) {
    throw KernelFault(fmt::format(
        "thread {}: {}", fault_.thread,
        fmt::format(fmt::runtime(fault_.what), fault_.word, fault_.first, fault_.second)));
  }
  return running.work;
}

}  // namespace

int64_t run_block(const BlockShape& shape, const std::function<void()>& body, int64_t work_limit) {
  if (shape.threads < 1 || shape.threads > kMostThreads) {
    throw KernelFault(
        fmt::format("a block has 1 to {} threads, not {}", kMostThreads, shape.threads));
  }
  if (shape.shared_bytes < 0 || shape.shared_bytes > kMostSharedBytes) {
    throw KernelFault(fmt::format("a block has up to {} bytes of shared memory, not {}",
                                  kMostSharedBytes, shape.shared_bytes));
  }
  thread_local const auto owned = std::make_unique<Scheduler>();
  scheduler = owned.get();
  return scheduler->run(shape, body, work_limit);
}

void fault(const char* what, const char* word, int64_t first, int64_t second) {
  scheduler->stop({what, word, first, second, running.thread});
}

bool meet_block(bool vote) {
  return scheduler->meet_block(vote);
}

void meet_warp(WarpInstruction instruction, void* operands) {
  scheduler->meet_warp(instruction, operands);
}

// A real copy may land at any moment, so the old contents are lost at once.
void defer_copy(void* to, const void* from) {
  std::memset(to, kPoison, kCopyBytes);
  scheduler->copies().push_back({to, from});
}

void complete_copies() {
  for (const PendingCopy& copy : scheduler->copies()) {
    if (copy.from == nullptr) {
      std::memset(copy.to, 0, kCopyBytes);
    } else {
      std::memcpy(copy.to, copy.from, kCopyBytes);
    }
  }
  scheduler->copies().clear();
}

}  // namespace attncheck::cuda::host
