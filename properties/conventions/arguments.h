// Which types, parameters, optional tensors and edge values a kernel takes.
#pragma once

#include "properties/conventions/samples.h"

namespace attncheck::conventions {

inline constexpr const char* kTypes = "types";
inline constexpr const char* kEdges = "edge values";

void survey_types(Sampler& sampler, const Setup& base, Findings& findings);

// Takes from `base` the tensors that the kernel does not need, and tries each flag and word.
void survey_needs(Sampler& sampler, Setup& base, Findings& findings);

void survey_features(Sampler& sampler, const Setup& base, Findings& findings);

// With each size of these kinds times the factor, or 1 for a factor of 0.
Setup resized(const Sampler& sampler, Setup setup, const std::map<Counts, double>& factors);

}  // namespace attncheck::conventions
