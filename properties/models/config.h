// A model as a config.json of transformers describes it.
#pragma once

#include "properties/models/model.h"

namespace attncheck {

Model model_from_config(const std::string& name, const Params& config);

}  // namespace attncheck
