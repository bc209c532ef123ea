// Files of tensors as users save them: safetensors, .npy and .npz, told apart by their content.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "core/tensor.h"

namespace attncheck {

using Metadata = std::map<std::string, std::string>;

// NumPy has no bf16, and stores it as two opaque bytes. Only the user can say that they are bf16.
enum class Opaque { refuse, as_bf16 };

// An open file. A tensor is read, and its type checked, only when it is asked for.
struct StoredTensors {
  std::map<std::string, std::function<Tensor(Opaque)>> loaders;  // a .npy has the one name ""
  Metadata metadata;
  Metadata texts = {};  // entries that hold a string in place of a tensor
};

// Its errors, and those of the loaders, name the file.
StoredTensors open_tensor_file(const std::filesystem::path& path);

// Only Python can read these, so they are refused until a reader is set.
using PyTorchReader = std::function<StoredTensors(const std::filesystem::path&)>;
void set_pytorch_reader(PyTorchReader reader);
StoredTensors open_pytorch_file(const std::filesystem::path& path);

// As .npz if the path ends so, `out` alone as .npy, and otherwise as safetensors.
void write_result_file(const std::filesystem::path& path, const TensorMap& outputs);

}  // namespace attncheck
