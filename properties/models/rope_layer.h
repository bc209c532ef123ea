// The RoPE that a transformers config.json describes.
#pragma once

#include <optional>

#include "properties/models/model.h"

namespace attncheck {

// Nothing for a config that names no base. Throws InputError for a RoPE that `rope` cannot state.
std::optional<ModelLayer> rope_layer(const Params& config, const Shape& heads, int64_t head_size);

}  // namespace attncheck
