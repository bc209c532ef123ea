// Dropout and sigmoid weights in softmax's generator and its diagnosis.
#pragma once

#include "properties/variants/softmax_sizes.h"

namespace attncheck::suites {

// Sets `weight`, dropout_p and dropout_seed, in a case that is to have them.
void choose_weighting(Draft& draft);

// Adds `keep`, if the case has dropout and the kernel is not to draw the pattern.
void add_dropout_pattern(Draft& draft, const SoftmaxSizes& n);

// What is added to every score. Models with sigmoid weights add −ln Lk.
double draw_score_shift(Draft& draft, const SoftmaxSizes& n);

// The room for the lengths, less what reading a pattern out and a slower oracle take.
SoftmaxRoom room_under_weighting(const Draft& draft, const SoftmaxSizes& n, SoftmaxRoom room);

Extras weighting_shapes();
Extras weighting_shapes_with_gradients();

void add_weighting_readings(const Problem& problem, Conventions& found);

}  // namespace attncheck::suites
