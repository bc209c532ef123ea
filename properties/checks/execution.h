// Guarded runs of an implementation: it gets copies of the inputs and marked outputs, each
// between guard zones, so that nothing it does to memory goes unseen or reaches another run.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/implementation.h"

namespace attncheck {

// Consecutive stride seeds, from a multiple of this, give each input each kind of view.
inline constexpr uint64_t kKindsOfView = 4;

// Repeated, it is a NaN in every floating type, with a payload that arithmetic does not make.
inline constexpr uint16_t kUnwrittenMark = 0xfff5;

struct Execution {
  RunResult result;
  TensorMap outputs;  // without the omitted ones
  double seconds = 0;
  std::optional<std::string> changed_input;
  std::optional<std::string> bad_write;  // an element left unwritten, or a write outside

  bool done() const { return result.status == RunResult::Status::done; }
};

// One axis of one input gets a stride that only sparse memory can hold.
struct Spread {
  std::string input;
  int axis;
  int64_t stride;
};

// How the inputs lie in memory. By default they are contiguous.
struct Views {
  std::optional<uint64_t> stride_seed = {};  // all are views with strides drawn from it
  std::optional<Spread> spread = {};
};

// The implementation gets the problem in the presentation that it asks for.
Execution execute(const Implementation& implementation, const Problem& problem,
                  const Views& views = {});

// One call of a series.
struct Turn {
  int place = 0;  // calls with the same place have the same shapes, and get the same memory
  bool interleaved = false;  // under autograd, another forward pass runs before the backward one
  int64_t series = 0;        // the same for all calls of one series, which sets it
};

// A kernel in another process. It guards copies of its own, and so is handed the inputs themselves.
class IsolatedImplementation : public Implementation {
 public:
  using Implementation::Implementation;

  RunResult run(const Problem& problem, const TensorMap& outputs) const final {
    return run_turn(problem, outputs, std::nullopt);
  }
  virtual RunResult run_turn(const Problem& problem, const TensorMap& outputs,
                             const std::optional<Turn>& turn) const = 0;

  // Keeps the calls of other threads out while the lock is held.
  virtual std::unique_lock<std::recursive_mutex> reserve() const { return {}; }

  virtual bool is_untrusted() const = 0;
};

// Whether it runs under --untrusted, where any skip of its own fails.
bool is_untrusted(const Implementation& implementation);

class CallBuffers;

// Calls that follow each other directly, on memory that lasts as long as the series. Writing to
// what an earlier call was given, or has returned, is a bad write.
class Series {
 public:
  explicit Series(const Implementation& implementation);

  Execution execute(const Problem& plain, Turn turn);

 private:
  // From a turn's place and its inputs' shapes to the place that it gets.
  using Layouts = std::map<std::pair<int, std::vector<Shape>>, int>;

  Execution execute_presented(const Problem& problem, Turn turn);

  const Implementation& implementation_;
  int64_t number_;
  std::unique_lock<std::recursive_mutex> reservation_;
  std::map<int, std::shared_ptr<CallBuffers>> places_;
  Layouts layouts_;
};

}  // namespace attncheck
