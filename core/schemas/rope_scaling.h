// RoPE's parameter `scaling`: a `rope_scaling` or `rope_parameters` object of transformers.
#pragma once

#include "core/params.h"

namespace attncheck::schemas {

// With `rope_type` under that name, the defaults filled in and no nulls. Refuses a type or a
// setting that is not known, since either may change the frequencies.
Params resolve_scaling(const Params& given);

// What a resolved scaling multiplies the cosines and sines by.
double attention_factor_of(const Params& scaling);

// Without the settings that are also parameters of `rope`, such as `rope_theta`.
Params frequency_settings(const Params& scaling);

}  // namespace attncheck::schemas
