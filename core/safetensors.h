// The safetensors format: an 8-byte header length, a JSON header, then the tensors' bytes.
#pragma once

#include <filesystem>
#include <iosfwd>

#include "core/bytes.h"
#include "core/tensor_files.h"

namespace attncheck {

struct TensorFile {
  TensorMap tensors;
  Metadata metadata;
};

bool is_safetensors(const Bytes& file);
StoredTensors parse_safetensors(const Bytes& file);

// The tensors are views of the mapped file, so only those that are used get read.
TensorFile read_safetensors(const std::filesystem::path& path);

void write_safetensors(std::ostream& stream, const TensorFile& file);
void write_safetensors(const std::filesystem::path& path, const TensorFile& file);

}  // namespace attncheck
