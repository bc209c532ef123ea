// qk_norm, more value heads than key heads, and beta in f32: how the gate draws them, and how a
// kernel may misread them.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck::suites {

bool draw_qk_norm(Draft& draft);
bool has_more_value_heads(Draft& draft);
bool has_wide_beta(Draft& draft);

// Hv, which is `key_heads` unless `more` or --dim says otherwise.
int64_t draw_value_heads(Draft& draft, int64_t key_heads, int64_t query_heads, bool more);

// Gives the rows of q and k lengths that only qk_norm takes away. Unless `by_token`, rows that are
// equal stay so.
void vary_row_lengths(Draft& draft, bool by_token);

Extras delta_specialty_shapes();
Extras delta_specialty_shapes_with_gradients();

Conventions delta_specialty_readings(const Problem& problem);

}  // namespace attncheck::suites
