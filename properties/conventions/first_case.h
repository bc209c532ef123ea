// Finding one case that a kernel of unknown limits answers, and its layout.
#pragma once

#include "properties/conventions/readings.h"
#include "properties/conventions/samples.h"

namespace attncheck::conventions {

inline constexpr const char* kFirstCase = "the first case";

struct FirstCase {
  Sample sample;
  Reading reading;  // under which it is right, or else the nearest
  bool is_explained = false;
  double distance = 0;
};

// Throws InputError if the kernel answers none.
FirstCase find_first_case(Sampler& sampler, const Reader& reader);

// All combinations of the tangled flags and words that the kernel is handed, the plainest first.
std::vector<Params> handed_combinations(const Sampler& sampler);

// What the layout of the first case says of the kernel's.
void report_layout(Sampler& sampler, const Reader& reader, const FirstCase& first,
                   Findings& findings);

}  // namespace attncheck::conventions
