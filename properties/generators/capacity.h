// How large a generated case may be.
#pragma once

#include <string_view>

#include "core/dtype.h"
#include "core/error.h"

namespace attncheck {

// In elements. Without --large, a kernel that widens everything to f32, repeats the keys for each
// query head and holds all scores stays under 1 GiB.
struct Capacity {
  Capacity(DType storage, bool large);

  double scores;         // B·Hq·Lq·Lk
  double repeated_keys;  // k and v, with a copy for each query head
  double inputs;
  double outputs;
};

// The limits ask for a case past the capacity.
class TooLarge : public InputError {
 public:
  using InputError::InputError;
};

void require_room(std::string_view what, double count, double most, bool large);

}  // namespace attncheck
