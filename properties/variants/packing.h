// Packed sequences, for the generators and the diagnosis of the three cores.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck::suites {

// Whether this case is packed. It never is for a kernel that does not take cu_seqlens.
bool draw_packing(Draft& draft);
int64_t draw_batch(Draft& draft, bool packed);

// A tensor of offsets, and the dimensions that it cuts.
struct PackedAxis {
  std::string tensor;
  Names dims;
  int64_t length;
  bool decodes = false;  // most sequences have one token, as in a server's batch
};

// Adds the offsets of sequences that each stay inside --dim. Returns N.
int64_t add_offsets(Draft& draft, const std::vector<PackedAxis>& axes);

// The queries and the keys of the sequence that a query belongs to.
struct OwnSequence {
  Range queries;
  Range keys;

  bool holds_key(int64_t key) const { return key >= keys.begin && key < keys.end; }
};

// Nothing if the problem is not packed.
std::optional<OwnSequence> own_sequence(const Problem& problem, int64_t query);

}  // namespace attncheck::suites
