// What the GPU oracle leaves to the CPU's, as far as that shows without reading q, k or v.
#pragma once

#include "core/case.h"
#include "core/contract.h"
#include "core/problem.h"

namespace attncheck::reference::gpu {

// These throw NotCovered.
void require_covered(const Problem& problem);
void require_covered(const Precision& precision);

// Whether validate() reads no element of q, k, v or grad_out, so that they may be stand-ins.
bool is_validated_unread(const Case& given);

}  // namespace attncheck::reference::gpu
