// Reading .pt files, which only PyTorch can do.
#pragma once

#include <filesystem>

#include "core/tensor_files.h"

namespace attncheck::adapters {

// In a Python process of its own, with weights_only=True. `program` is attncheck itself.
StoredTensors read_pytorch_file(const std::filesystem::path& path, const std::string& program,
                                const std::string& python);

}  // namespace attncheck::adapters
