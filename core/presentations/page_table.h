// Where each sequence's keys lie in a paged cache, in either of the two spellings.
#pragma once

#include <string>
#include <vector>

#include "core/tensor.h"

namespace attncheck {

inline constexpr const char* kBlockTable = "block_table";
inline constexpr const char* kKvIndptr = "kv_indptr";

struct PageTable {
  int64_t page_size = 1;
  Shape lengths;             // in keys, by sequence
  std::vector<Shape> pages;  // by sequence, the entries that are in use
  Shape csr_starts = {};     // by sequence, its first place in kv_indices, in that spelling only

  int64_t sequences() const { return std::ssize(lengths); }
  int64_t keys_in(int64_t sequence, int64_t entry) const;
  // "block_table[1,2]" or "kv_indices[5]"
  std::string entry_name(int64_t sequence, int64_t entry) const;
};

inline int64_t pages_for(int64_t keys, int64_t page_size) {
  return (keys + page_size - 1) / page_size;
}

// From a paged case's inputs, whose `k` is a pool. Refuses a length past its table, and an entry in
// use that points outside the pool.
PageTable read_page_table(const TensorMap& inputs);

// block_table and kv_len. Entries that are not in use take their ids from `filler` in turn.
TensorMap spell_as_rows(const PageTable& table, int64_t width, const Shape& filler);
// kv_indptr, kv_indices and kv_last_page_len.
TensorMap spell_as_csr(const PageTable& table);

// Numbers past its range become its nearest end.
Tensor as_int32(const Tensor& integers);

}  // namespace attncheck
