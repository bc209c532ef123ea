// A problem on a device, and its answers and budgets there. Nothing here is checked: see oracle.h.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "core/contract.h"
#include "reference/allowance.h"
#include "reference/gpu/layout.h"
#include "reference/gpu/venue.h"
#include "reference/sequences.h"

namespace attncheck::reference::gpu {

struct Answers {
  Precision precision;
  Memory memory;
  std::map<std::string, Span<ElementAnswer>, std::less<>> outputs = {};  // row-major
  // What holds for all elements of each output, and for the problem. The vectors are empty.
  Allowances traits = {};
  bool has_tied_tops = false;

  std::vector<ElementAnswer> fetch(const std::string& output, int64_t first, int64_t count) const {
    return memory.fetch(outputs.at(output).part(first, count));
  }
};

// Its methods throw NotCovered, and whatever the device throws.
class Solver {
 public:
  Solver(Problem problem, Venue venue);
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;

  // Its tensors may be stand-ins.
  const Problem& problem() const { return problem_; }
  const Venue& venue() const { return venue_; }

  // A problem that is not packed has one.
  const std::vector<Sequence>& sequences() const { return sequences_; }
  const Layout& layout_of(const Sequence& sequence) const { return layouts_[sequence.index]; }

  Answers solve(const Precision& precision) const;
  Output share_of(const Answers& answers, const std::string& output,
                  const Sequence& sequence) const;

 private:
  Allowances solve_sequence(const Sequence& sequence, Answers& answers) const;

  Problem problem_;
  Venue venue_;
  std::vector<Sequence> sequences_;
  std::deque<Layout> layouts_;
};

}  // namespace attncheck::reference::gpu
