// A kernel takes q, k and v as codes with scales, and may take v as a part of k. A Problem holds
// what they stand for: each such tensor's exact values, in f64 beside the parameter that names its
// type, and its scales with an entry for every row. So formulas, budgets and probes know of none of
// this, and the scales are cut, copied and paged along with their rows.
//
//   a file or a kernel's arguments ── spread ─→ rows ── (pages) ── decode ─→ the plain form
//                                  ←─ finish ──      ←─ (pages) ── encode ──
#pragma once

#include "core/problem.h"

namespace attncheck {

// Whether a kernel gets it in another form than the plain one.
bool has_stored_form(const Problem& problem);

// With each type named, and each descale that follows its tensor's rows spread over them.
Case spread_descales(const Variant& variant, Case given);

// From what spread_descales() gives, once any pages are gathered. A case that is plain already has
// its values moved to the nearest that can be stored.
Case decode(const Variant& variant, Case rows);

// The same move, for a problem whose inputs have been changed in place of being validated.
Problem on_grid(Problem problem);

// The inputs as codes, still with a descale for every row. Throws Unsupported for a value that
// cannot be stored exactly.
TensorMap encode(const Problem& plain);

// Gives the descales of encode()'s result, which may lie in pages by now, their own shapes. Entries
// that no row uses get the tensor's filler, or 1.
void finish_descales(const Problem& plain, TensorMap& stored,
                     const std::map<std::string, double>& fillers = {});

// `plain` with these tensors in place of its own q, k, v and scales.
Problem with_stored_inputs(Problem plain, const TensorMap& stored);

// As a kernel gets it, without pages. One that is in that form already stays as it is.
Problem as_stored(const Problem& problem);

// For each element of an input with a stored type, a number of about its tensor's size, whose whole
// multiples from -3 to 3 can all be stored there.
Tensor exact_units(const Problem& plain, const std::string& name);

// Whether an input's values are codes times something.
bool has_scales(const Problem& plain, std::string_view name);

// Sets an input's scales to 1 in a plain case, so that 0 and 1 can be stored exactly.
void use_unit_scales(Case& plain, const std::string& name);

}  // namespace attncheck
