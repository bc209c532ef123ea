#include "core/presentations/page_table.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {
namespace {

// Far past any length or id that could be valid, and still exact.
int64_t as_integer(double value) {
  return static_cast<int64_t>(std::clamp(value, -0x1p53, 0x1p53));
}

// `axes` is for the message. A negative size is free.
Shape integers_of(const TensorMap& inputs, const std::string& name, const char* axes,
                  const Shape& sizes) {
  if (!inputs.contains(name)) {
    refuse("a paged cache needs the tensor '{}' {}", name, axes);
  }
  const Tensor& tensor = inputs.at(name);
  if (!is_integer(tensor.dtype())) {
    refuse("tensor '{}': expected integers, found {}", name, name_of(tensor.dtype()));
  }
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (!std::ranges::equal(tensor.shape(), sizes, fits)) {
    refuse("tensor '{}': expected shape {}{}, found {}", name, axes,
           sizes[0] < 0 ? "" : fmt::format(" with {} first", sizes[0]), to_string(tensor.shape()));
  }
  Shape integers;
  std::ranges::transform(tensor.values(), std::back_inserter(integers), as_integer);
  return integers;
}

void read_rows(const TensorMap& inputs, PageTable& table) {
  const Shape ids = integers_of(inputs, kBlockTable, "[N,M]", {-1, -1});
  const int64_t width = inputs.at(kBlockTable).dim(1);
  table.lengths = integers_of(inputs, "kv_len", "[N]", {inputs.at(kBlockTable).dim(0)});
  for (int64_t n = 0; n < table.sequences(); ++n) {
    const int64_t length = table.lengths[n];
    const int64_t used = pages_for(length, table.page_size);
    if (length < 0) {
      refuse("kv_len[{}] is {}, where a count of keys is expected", n, length);
    }
    if (used > width) {
      refuse(
          "kv_len[{0}] is {1}, past its table: block_table[{0}] has {2} entries of {3} keys, and "
          "block_table[{0},{2}] does not exist",
          n, length, width, table.page_size);
    }
    table.pages.emplace_back(ids.begin() + n * width, ids.begin() + n * width + used);
  }
}

void read_csr(const TensorMap& inputs, PageTable& table) {
  const Shape starts = integers_of(inputs, kKvIndptr, "[N+1]", {-1});
  if (starts.empty()) {
    refuse("tensor 'kv_indptr' is empty, but has one more entry than there are sequences");
  }
  const int64_t sequences = std::ssize(starts) - 1;
  const Shape ids = integers_of(inputs, "kv_indices", "[entries]", {-1});
  const Shape last = integers_of(inputs, "kv_last_page_len", "[N]", {sequences});
  for (int64_t n = 0; n <= sequences; ++n) {
    const int64_t least = n == 0 ? 0 : starts[n - 1];
    if (starts[n] < least || starts[n] > std::ssize(ids)) {
      refuse("kv_indptr[{}] is {}, but must lie from {} to the {} entries of kv_indices", n,
             starts[n], least, ids.size());
    }
  }
  for (int64_t n = 0; n < sequences; ++n) {
    const int64_t used = starts[n + 1] - starts[n];
    if (used > 0 && (last[n] < 1 || last[n] > table.page_size)) {
      refuse("kv_last_page_len[{}] is {}, but a last page holds from 1 to S={} keys", n, last[n],
             table.page_size);
    }
    table.lengths.push_back(used == 0 ? 0 : (used - 1) * table.page_size + last[n]);
    table.pages.emplace_back(ids.begin() + starts[n], ids.begin() + starts[n + 1]);
    table.csr_starts.push_back(starts[n]);
  }
  if (inputs.contains("kv_len") &&
      integers_of(inputs, "kv_len", "[N]", {sequences}) != table.lengths) {
    refuse("tensor 'kv_len' differs from the lengths that kv_indptr and kv_last_page_len give");
  }
}

Tensor int32_tensor(const Shape& shape, const Shape& integers) {
  const std::vector<double> values(integers.begin(), integers.end());
  return Tensor::from_values(DType::i32, shape, values);
}

}  // namespace

int64_t PageTable::keys_in(int64_t sequence, int64_t entry) const {
  return std::min(page_size, lengths[sequence] - entry * page_size);
}

std::string PageTable::entry_name(int64_t sequence, int64_t entry) const {
  return csr_starts.empty() ? fmt::format("block_table[{},{}]", sequence, entry)
                            : fmt::format("kv_indices[{}]", csr_starts[sequence] + entry);
}

PageTable read_page_table(const TensorMap& inputs) {
  const int64_t pool = inputs.at("k").dim(0);
  PageTable table{inputs.at("k").dim(2)};
  if (inputs.contains(kBlockTable) && inputs.contains(kKvIndptr)) {
    refuse("block_table and kv_indptr are two spellings of one table; give only one");
  }
  if (inputs.contains(kBlockTable)) {
    read_rows(inputs, table);
  } else {
    read_csr(inputs, table);
  }
  for (int64_t n = 0; n < table.sequences(); ++n) {
    for (int64_t entry = 0; entry < std::ssize(table.pages[n]); ++entry) {
      const int64_t page = table.pages[n][entry];
      if (page < 0 || page >= pool) {
        refuse("{} is {}, outside the pool of {} pages. Sequence {} needs it for its {} keys",
               table.entry_name(n, entry), page, pool, n, table.lengths[n]);
      }
    }
  }
  return table;
}

TensorMap spell_as_rows(const PageTable& table, int64_t width, const Shape& filler) {
  Shape ids;
  size_t filled = 0;
  for (const Shape& pages : table.pages) {
    for (int64_t entry = 0; entry < width; ++entry) {
      ids.push_back(entry < std::ssize(pages) ? pages[entry] : filler[filled++ % filler.size()]);
    }
  }
  return {{kBlockTable, int32_tensor({table.sequences(), width}, ids)},
          {"kv_len", int32_tensor({table.sequences()}, table.lengths)}};
}

TensorMap spell_as_csr(const PageTable& table) {
  Shape starts = {0};
  Shape ids;
  Shape last;
  for (int64_t n = 0; n < table.sequences(); ++n) {
    const Shape& pages = table.pages[n];
    ids.insert(ids.end(), pages.begin(), pages.end());
    starts.push_back(std::ssize(ids));
    last.push_back(pages.empty() ? 0 : table.keys_in(n, std::ssize(pages) - 1));
  }
  return {{kKvIndptr, int32_tensor({std::ssize(starts)}, starts)},
          {"kv_indices", int32_tensor({std::ssize(ids)}, ids)},
          {"kv_last_page_len", int32_tensor({std::ssize(last)}, last)}};
}

Tensor as_int32(const Tensor& integers) {
  if (integers.dtype() == DType::i32) {
    return integers;
  }
  std::vector<double> values = integers.values();
  for (double& value : values) {
    value = std::clamp<double>(value, INT32_MIN, INT32_MAX);
  }
  return Tensor::from_values(DType::i32, integers.shape(), values);
}

}  // namespace attncheck
