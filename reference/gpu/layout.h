// A problem that is not packed, as the kernels find it: its tensors, and tables of its heads and of
// the keys that each query and each tile of queries can see.
#pragma once

#include <vector>

#include "core/problem.h"
#include "reference/gpu/memory.h"
#include "reference/gpu/mirrors.h"

namespace attncheck::reference::gpu {

// What a sweep needs for each pair, each row and each key of a pass.
struct ScratchBytes {
  int64_t per_pair;
  int64_t per_row;
  int64_t per_key;
};

class Layout {
 public:
  // The problem's tensors are among the mirrors. Throws NotCovered if one is wild.
  Layout(Device& device, const Mirrors& mirrors, Problem problem);

  const Problem& problem() const { return problem_; }
  Elements input(const char* name) const;
  Masking masking() const;

  // After scaling.
  double largest_query() const { return largest_query_; }
  // Whether sums that are only bounds may be formed in f32.
  bool suits_f32() const { return suits_f32_; }

  // All rows of all heads.
  const Pass& whole() const { return whole_; }
  // The largest pass that fits the device's scratch memory.
  Pass largest_pass(const ScratchBytes& bytes) const;
  // Cut the whole into passes no larger than that: first by heads, and then each of those by rows.
  std::vector<Pass> by_heads(const Pass& largest) const;
  static std::vector<Pass> by_rows(const Pass& heads, const Pass& largest);

 private:
  std::vector<Extent> survey(const char* name, Span<int64_t> rows);
  std::vector<Query> list_queries(const std::vector<int64_t>& keys) const;
  std::vector<Head> list_heads(const std::vector<int64_t>& keys, int64_t group,
                               const std::vector<Extent>& of_values) const;
  std::vector<KeyRange> list_swept(const std::vector<Query>& queries) const;

  Device& device_;
  const Mirrors& mirrors_;
  Problem problem_;
  Memory memory_;
  Pass whole_{};
  bool suits_f32_ = false;
  double largest_query_ = 0;
};

}  // namespace attncheck::reference::gpu
