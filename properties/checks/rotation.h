#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

// RoPE keeps each row's norm, and products of rows do not change when all positions shift.
Check rotation(Subject& subject);

}  // namespace attncheck
