// Guesses at what a kernel computed in place of the right answer. None of them is confirmed yet.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

// Under it, `outputs` are the right answer to `reading`.
struct Hypothesis {
  std::string kind;  // equal for the same explanation of different witnesses
  std::string text;
  Case reading;
  TensorMap outputs;
  bool within_truncation = false;  // so small a loss may come from conversions that truncate
};

bool is_within_truncation(double factor, const Problem& problem);

// Nearby conventions, ignored inputs and layouts, the most specific first.
std::vector<Hypothesis> other_readings(const Evidence& evidence);

// A scale, a factor, a softcap or a RoPE base that takes away most of the error. Nothing if there
// are too few elements to fit.
std::optional<std::vector<Hypothesis>> fitted_readings(const Evidence& evidence,
                                                       const Contract& contract, Deadline deadline);

// An `lse` in which the ALiBi term counts from another origin.
std::vector<Hypothesis> shifted_lse_readings(const Evidence& evidence);

// The 16-bit type in which the weighted values were summed key by key, if doing so gives the worst
// row.
std::optional<DType> narrow_accumulator(const Evidence& evidence);

// The witness's outputs, with these values in the judged part of one of them.
TensorMap with_values(const Evidence& evidence, const std::vector<double>& values);

}  // namespace attncheck
