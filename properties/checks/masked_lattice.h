// The laws of a masked lattice.
#pragma once

#include "properties/checks/concealment.h"

namespace attncheck {

// What the absent cells hold, and a kernel's entries for them.
std::vector<Concealment> conceal_absent(const Subject& subject);

// Both: absent cells, padding and the order of the axes change nothing. The block's absent outputs
// are 0. A contraction renormalizes like masked softmax, and composes like a Kronecker product.
Check block_lattice_laws(Subject& subject);
Check contraction_lattice_laws(Subject& subject);

}  // namespace attncheck
