// The safetensors format: an 8-byte header length, a JSON header, then the tensors' bytes.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "core/tensor.h"

namespace attncheck {

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  TensorMap tensors;
  Metadata metadata;
};

// The tensors are views of the mapped file, so only those that are used get read.
TensorFile read_safetensors(const std::filesystem::path& path);

void write_safetensors(const std::filesystem::path& path, const TensorFile& file);

}  // namespace attncheck
