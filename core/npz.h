// NumPy's .npz format: a zip archive of .npy files.
#pragma once

#include <filesystem>

#include "core/tensor_files.h"

namespace attncheck {

StoredTensors open_npz(const std::filesystem::path& path);

// Uncompressed, like np.savez.
void write_npz(const std::filesystem::path& path, const TensorMap& tensors);

}  // namespace attncheck
