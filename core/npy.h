// NumPy's .npy format, versions 1 to 3: a header that is a Python dict, then the elements.
#pragma once

#include <optional>
#include <string>

#include "core/bytes.h"
#include "core/tensor_files.h"

namespace attncheck {

bool is_npy(const Bytes& file);

// No header is longer. NumPy's own reader stops at 10,000, and the highest rank needs under 400.
inline constexpr uint64_t kMaxNpyHeaderBytes = 65'535;

// Refuses what parse_npy would, given the size of the file and a start that holds the header.
void check_npy(const Bytes& start, uint64_t file_size, Opaque opaque);

// A view of `file`, unless its elements are big-endian or unaligned.
Tensor parse_npy(const Bytes& file, Opaque opaque);

// A longer file holds no parameter: a header of 128 bytes, and 4 bytes for each letter.
inline constexpr uint64_t kMaxNpyTextBytes = 1024;

// What np.save makes of one short string, with '?' for letters outside ASCII.
std::optional<std::string> npy_text(const Bytes& file);

// bf16 is widened to f32, which is exact and which NumPy can compute with.
std::string to_npy(const Tensor& tensor);

}  // namespace attncheck
