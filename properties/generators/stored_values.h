// Turns drawn values into what a kernel with a quantized or a latent cache is given. No math
// library is involved, so golden vectors get the same bits on every platform.
#pragma once

#include <map>
#include <string>

#include "core/case.h"

namespace attncheck {

// Which of its type's codes a tensor uses. The simplest comes first.
enum class CodeRange {
  loose,      // its scales leave some room, which differs from one to the next
  full,       // each scale puts its largest value on the largest code, as a quantizer does
  subnormal,  // only the smallest codes
  every,      // any code is as likely as another, whatever values were drawn
};

struct StoredInput {
  bool has_descale = false;
  CodeRange range = CodeRange::loose;
};

struct Storing {
  std::map<std::string, StoredInput> inputs;  // those whose type a parameter of the case names
  bool stays_in_f16 = false;                  // a kernel may dequantize to f16
  int64_t page_size = 0;                      // if the case is going to be paged
  bool will_be_copied = false;                // as reference/copies.h does
  uint64_t seed = 0;
};

// Makes `v` the first channels of `k`, and moves the channels that made the scores behind them.
void put_values_in_keys(Case& drawn);

// Adds the scales, and leaves values that validate() moves to the nearest that can be stored.
void add_scales(Case& drawn, const Storing& storing);

}  // namespace attncheck
