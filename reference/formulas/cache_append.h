#pragma once

#include "reference/appended_codes.h"
#include "reference/formulas/common.h"

namespace attncheck::reference {

// pool[slot div S, :, slot mod S] = tokens[t], for each slot = slot_mapping[t] that is not negative
inline void append_tokens(const Tensor& tokens, const Tensor& slot_mapping, const Tensor& pool) {
  const int64_t page_size = pool.dim(2);
  const std::vector<double> slots = slot_mapping.values();
  for (int64_t t = 0; t < std::ssize(slots); ++t) {
    if (slots[t] >= 0) {
      const auto slot = static_cast<int64_t>(slots[t]);
      pool.select(0, slot / page_size).select(1, slot % page_size).copy_from(tokens.select(0, t));
    }
  }
}

template <class T>
void cache_append(const Arithmetic<T>& /*m*/, const Problem& problem, const TensorMap& outputs) {
  for (const auto& [tokens, pool] : {std::pair("k", "k_cache"), std::pair("v", "v_cache")}) {
    outputs.at(pool).copy_from(problem.input(pool));
    append_tokens(tokens_as_stored(problem, tokens), problem.input("slot_mapping"),
                  outputs.at(pool));
  }
}

}  // namespace attncheck::reference
