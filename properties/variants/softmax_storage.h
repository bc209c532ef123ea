// The gate's decisions on how a softmax case stores q, k and v: their types, their scales, and
// whether the values are a part of the keys.
#pragma once

#include "properties/variants/softmax_sizes.h"

namespace attncheck::suites {

// Before the sizes, which depend on it.
void choose_storage(Draft& draft);

// The sizes of D that hold whole blocks, and then those of Dv.
int64_t draw_key_width(Draft& draft, const Shape& usual);
int64_t draw_value_width(Draft& draft, int64_t d, const Shape& usual, double probability);

// Once the presentation has had its say on the plain values.
void store_softmax_inputs(Draft& draft);

Extras softmax_storage_shapes();

void add_storage_readings(const Problem& problem, Conventions& found);

}  // namespace attncheck::suites
