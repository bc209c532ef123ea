// Fills for the edges that several variants share.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck::suites {

// A power of two by which to scale values: 1, unless the case has huge or tiny ones. `headroom` is
// by how much the variant's sums may exceed a value.
double value_size(Draft& draft, double headroom = 1);

// The same for grad_out.
double grad_out_size(Draft& draft);

// A power of two by which to multiply the keys and divide the queries.
double key_size(Draft& draft);

// `fill` times `factor`, and with outlier channels and zero rows if the case has them.
Fill with_edges(Draft& draft, const Fill& fill, double factor = 1);

// Sets `scale` to one of `usual`, or to a negative one if the case has that edge.
void choose_scale(Draft& draft, const Names& usual, double probability);

// The most negative number of the storage type.
double lowest_number(DType dtype);

}  // namespace attncheck::suites
