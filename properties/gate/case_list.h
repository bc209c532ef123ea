// The cases of one variant, type and pass: the schedule's rounds, then real shapes and edge values,
// then what was asked for by name.
#pragma once

#include <optional>
#include <vector>

#include "properties/gate/named_sizes.h"
#include "properties/gate/schedule.h"

namespace attncheck {

// What is the same in each type.
struct Supplement {
  std::vector<Recipe> extras = {};
  std::vector<NamedSize> sizes = {};
  Names promises = {};         // that are required
  bool is_side_batch = false;  // it has fewer rounds
  bool has_only_extras = false;
};

// The real shapes and edges that the limits leave. `optional` are the variant's optional tensors
// and parameters.
std::vector<Recipe> extras_for(const Schedule& schedule, const Limits& limits,
                               const Names& optional);

class CaseList {
 public:
  // `cases` is its share of --cases. A list is longer only if what is named needs that.
  CaseList(Schedule schedule, DType dtype, const Supplement& supplement,
           std::optional<int64_t> cases);

  int64_t size() const { return rounds_ + extra_count_ + std::ssize(asked_); }
  Recipe recipe(int64_t index) const;
  // The case to run in this turn, if a run ends at its first failure. Two rounds catch most faults,
  // and most of the others need a real shape or an edge.
  int64_t most_telling(int64_t turn) const;

 private:
  void add_sizes(const std::vector<NamedSize>& sizes, int64_t wanted);
  void add_promises(const Names& promises);

  Schedule schedule_;
  DType dtype_;
  int64_t rounds_;
  std::vector<Recipe> extras_;
  int64_t extra_count_;  // a long run repeats them, with other seeds
  std::vector<Recipe> asked_;
};

}  // namespace attncheck
