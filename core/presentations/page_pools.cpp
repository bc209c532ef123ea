#include "core/presentations/page_pools.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/stored/names.h"

namespace attncheck {
namespace {

// Rows [heads,keys,channels] of a pool or of a sequence. A page may be one short row, for which a
// Tensor's view would cost more than the copy.
struct KeyRows {
  std::byte* data;
  const int64_t* strides;
};

void copy_key_rows(KeyRows from, KeyRows to, const Shape& shape, int64_t bytes) {
  const bool is_dense = from.strides[2] == 1 && to.strides[2] == 1;
  const bool rows_touch = is_dense && from.strides[1] == shape[2] && to.strides[1] == shape[2];
  const int64_t keys_in_run = rows_touch ? shape[1] : 1;
  const int64_t run = is_dense ? keys_in_run * shape[2] : 1;
  for (int64_t head = 0; head < shape[0]; ++head) {
    for (int64_t key = 0; key < shape[1]; key += keys_in_run) {
      for (int64_t channel = 0; channel < shape[2]; channel += run) {
        const auto place = [&](const KeyRows& rows) {
          return rows.data + bytes * (head * rows.strides[0] + key * rows.strides[1] +
                                      channel * rows.strides[2]);
        };
        std::memcpy(place(to), place(from), run * bytes);
      }
    }
  }
}

void move_pages(const Tensor& pool, const PageTable& table, const std::vector<Tensor>& sequences,
                bool into_pool) {
  const int64_t bytes = byte_size(pool.dtype());
  Shape shape = {pool.dim(1), 0, pool.dim(3)};
  for (int64_t n = 0; n < table.sequences(); ++n) {
    const Shape& strides = sequences[n].strides();
    for (int64_t entry = 0; entry < std::ssize(table.pages[n]); ++entry) {
      const KeyRows page{pool.data() + table.pages[n][entry] * pool.strides()[0] * bytes,
                         &pool.strides()[1]};
      const KeyRows keys{sequences[n].data() + entry * table.page_size * strides[1] * bytes,
                         strides.data()};
      shape[1] = table.keys_in(n, entry);
      copy_key_rows(into_pool ? keys : page, into_pool ? page : keys, shape, bytes);
    }
  }
}

}  // namespace

Shape key_counts(const TensorMap& plain) {
  Shape lengths(plain.at("k").dim(0), plain.at("k").dim(2));
  for (const std::string name : {"kv_len", "cu_seqlens", "cu_seqlens_k"}) {
    if (plain.contains(name)) {
      const std::vector<double> values = plain.at(name).values();
      lengths.assign(values.begin(), values.end());
    }
  }
  if (plain.contains("cu_seqlens")) {
    std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
    lengths.erase(lengths.begin());
  }
  return lengths;
}

Names tensors_by_key(const TensorMap& inputs) {
  Names names;
  for (const std::string own : {"k", "v"}) {
    for (const std::string& name : {own, descale_of(own), block_scales_of(own)}) {
      if (inputs.contains(name) && inputs.at(name).rank() == 4) {
        names.push_back(name);
      }
    }
  }
  return names;
}

std::vector<Tensor> keys_by_sequence(const Problem& plain, std::string_view name) {
  return keys_by_sequence(plain.input(name), key_counts(plain.inputs),
                          plain.find("cu_seqlens") != nullptr);
}

std::vector<Tensor> keys_by_sequence(const Tensor& plain, const Shape& lengths, bool packed) {
  std::vector<Tensor> sequences;
  int64_t first = 0;
  for (int64_t n = 0; n < std::ssize(lengths); ++n) {
    sequences.push_back(plain.select(0, packed ? 0 : n).slice(1, first, first + lengths[n]));
    first += packed ? lengths[n] : 0;
  }
  return sequences;
}

void gather_pages(const Tensor& pool, const PageTable& table,
                  const std::vector<Tensor>& sequences) {
  move_pages(pool, table, sequences, /*into_pool=*/false);
}

void scatter_pages(const std::vector<Tensor>& sequences, const PageTable& table,
                   const Tensor& pool) {
  move_pages(pool, table, sequences, /*into_pool=*/true);
}

}  // namespace attncheck
