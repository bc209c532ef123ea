// Which of a variant's specialties the gate draws.
#pragma once

#include <vector>

#include "properties/gate/examine.h"
#include "properties/generators/recipe.h"

namespace attncheck {

// The limits with those that --always names or a candidate asks for, as far as they can be drawn.
Limits with_specialties(const Variant& variant, const std::vector<Candidate>& candidates,
                        const Names& always, Limits limits);

// Whether its cases come beside a batch without any specialty. They do unless one is needed.
bool is_side_batch(const Limits& limits);

// The limits of each batch that these make: without any specialty, and then the side batches.
// Kernels that ask for different ones get different batches, so that none has fewer cases for
// another's sake.
std::vector<Limits> by_batch(const Variant& variant, const std::vector<Candidate>& candidates,
                             const Limits& limits, bool gradients);

// Whether all its cases have codes, scales or a latent cache, or else some.
bool always_stores(const Variant& variant, const Limits& limits);
bool draws_storage(const Variant& variant, const Limits& limits);

// What a program gets along with the later arguments that are asked for, such as dropout_p with
// `keep`. An argument of several specialties stands for the first.
Names implied_arguments(const Variant& variant, const Names& always, const Params& fixed);

// The names, arguments and dimensions that only specialties have which the limits do not draw.
Names of_undrawn_specialties(const Variant& variant, const Limits& limits);

}  // namespace attncheck
