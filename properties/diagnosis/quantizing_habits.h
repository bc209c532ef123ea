// Which roundings to 8 bits a result's errors follow. That errors are of their size proves little,
// since most small bugs are too. No bug follows the pattern of a grid.
#pragma once

#include "properties/diagnosis/evidence.h"

namespace attncheck {

struct FoundHabits {
  Quantization quantization;  // allows nothing if no habit explains the errors
  bool is_conclusive;         // there were enough of them for any habit to show
};

FoundHabits find_quantizing_habits(const Evidence& evidence, const Contract& contract,
                                   Deadline deadline);

}  // namespace attncheck
