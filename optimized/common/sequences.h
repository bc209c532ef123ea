// The sequences of a softmax case: where their queries are, and where their keys are.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"

namespace attncheck {

struct SoftmaxSequence {
  int64_t item = 0;         // along B
  int64_t first_query = 0;  // along Lq
  int64_t queries = 0;
  int64_t keys = 0;
  std::vector<int64_t> pages;  // those that hold its keys, in order; none in a plain case
};

// What a back end that reads pages asks for: both spellings of the table.
inline Names page_tables() {
  return {"block_table", "kv_indptr"};
}

// And one that also reads quantized and latent caches.
inline Names every_cache() {
  Names names = page_tables();
  names.insert(names.end(), {"k_type", "value_dim"});
  return names;
}

// Whether k and v are pools of pages, under either spelling of the table.
bool reads_pages(const Problem& problem);

// For a plain or a paged case. Only a paged one may have cu_seqlens. No unused entry is read.
std::vector<SoftmaxSequence> softmax_sequences(const Problem& problem);

// One for each batch item, with all of its queries and keys.
std::vector<SoftmaxSequence> whole_items(int64_t batch, int64_t queries, int64_t keys);

}  // namespace attncheck
