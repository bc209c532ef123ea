// How softmax attention turns scores into weights, where it differs from a plain softmax: sigmoid
// weights, and dropout.
#pragma once

#include "core/implementation.h"
#include "core/problem.h"

namespace attncheck {

inline constexpr const char* kWeight = "weight";
inline constexpr const char* kDropoutP = "dropout_p";
inline constexpr const char* kDropoutSeed = "dropout_seed";
// The dropout pattern, true for each weight that stays.
inline constexpr const char* kKeep = "keep";

// These three answer for a problem of any variant.
bool has_sigmoid_weights(const Params& params);
double dropout_rate(const Params& params);
// It has dropout and no `keep`, and so no one right answer.
bool lacks_pattern(const Problem& problem);

// Refuses such a problem.
void require_pattern(const Problem& problem);
// `keep`, or null without dropout. It too refuses a problem that lacks it.
const Tensor* pattern_of(const Problem& problem);

Problem with_pattern(const Problem& problem, const Tensor& keep);
Problem without_pattern(Problem problem);
Case without_dropout(const Problem& problem);

bool takes_dropout_seed(const Traits& traits);

// Whether the kernel draws a pattern for itself, and does not follow the problem's `keep`.
bool draws_own_pattern(const Traits& traits, const Problem& problem);

// Such a kernel is never shown `keep`, which then only tells the oracle what it drew. One that
// follows `keep` is not shown the seed.
Problem with_seed_or_pattern(const Traits& traits, Problem problem);

}  // namespace attncheck
