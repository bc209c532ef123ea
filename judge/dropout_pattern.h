// Whether a dropout pattern could have come from independent draws at its rate. docs/dropout.md
// derives the limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace attncheck {

// What became of a weight. Nothing is known of one that is hidden, or was not read out.
enum class Fate : uint8_t { unknown, kept, dropped };

struct DropoutPattern {
  Shape shape;              // [B,Hq,Lq,Lk]
  std::vector<Fate> fates;  // row-major
};

struct PatternFault {
  std::string symptom;  // "rate", "independence" or "seed"
  std::string message;
};

// The strongest sign of a wrong rate, in all of the pattern or in a part, or of a part that follows
// from another.
std::optional<PatternFault> find_pattern_fault(const DropoutPattern& pattern, double rate);

// The same between the patterns of two seeds, at any displacement. `seeds` names them.
std::optional<PatternFault> find_shared_draws(const DropoutPattern& first,
                                              const DropoutPattern& second, double rate,
                                              const std::string& seeds);

}  // namespace attncheck
