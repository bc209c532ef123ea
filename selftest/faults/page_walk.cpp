#include "selftest/faults/page_walk.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "selftest/faults/matrix.h"

namespace attncheck::faults {
namespace {

using enum Fault;

std::vector<int64_t> whole_numbers(const Tensor& tensor) {
  const std::vector<double> values = tensor.values();
  return {values.begin(), values.end()};
}

// The elements that follow the first one in memory, unless that would leave the tensor's own span.
Tensor as_if_contiguous(const Tensor& table) {
  const bool gaps_only = table.strides()[0] >= table.dim(1) && table.strides()[1] >= 1;
  const Shape dense = row_major_strides(table.shape());
  return gaps_only ? Tensor(table.dtype(), table.shape(), dense, table.data(), {}) : table;
}

int64_t narrowed(int64_t id, const Quirks& quirks) {
  return quirks.has(page_id_narrowed) ? id % quirks.limit : id;
}

}  // namespace

PageWalker::PageWalker(const Problem& paged, const Quirks& quirks)
    : quirks_(quirks),
      pool_pages_(paged.input("k").dim(0)),
      page_size_(paged.input("k").dim(2)),
      packed_(paged.find("cu_seqlens") != nullptr),
      csr_(paged.find("kv_indptr") != nullptr),
      lengths_(whole_numbers(paged.input(csr_ ? "kv_last_page_len" : "kv_len"))) {
  const int64_t count = std::ssize(lengths_);
  first_queries_ = packed_ ? whole_numbers(paged.input("cu_seqlens")) : Shape(count + 1, 0);
  for (int64_t n = 0; n < count; ++n) {
    query_counts_.push_back(packed_ ? first_queries_[n + 1] - first_queries_[n] : paged.dim("Lq"));
  }
  if (csr_) {
    ids_ = whole_numbers(paged.input("kv_indices"));
    starts_ = whole_numbers(paged.input("kv_indptr"));
    return;
  }
  const Tensor& table = paged.input("block_table");
  ids_ = whole_numbers(quirks.has(table_strides_ignored) ? as_if_contiguous(table) : table);
  for (int64_t n = 0; n <= count; ++n) {
    starts_.push_back(n * table.dim(1));
  }
}

int64_t PageWalker::row_of(int64_t n) const {
  if (quirks_.has(table_row_by_query_token) && packed_) {
    return std::min(first_queries_[n], sequences() - 1);
  }
  if (quirks_.has(idle_sequence_takes_no_row) && packed_) {
    return n - std::count(query_counts_.begin(), query_counts_.begin() + n, 0);
  }
  return n;
}

int64_t PageWalker::first_entry(int64_t row) const {
  if (quirks_.has(csr_ ? indptr_start_ignored : table_row_of_first_sequence)) {
    return 0;
  }
  if (!csr_ && quirks_.has(table_width_from_longest)) {
    return row * round_up(std::ranges::max(lengths_), page_size_) / page_size_;
  }
  if (csr_ && quirks_.has(indptr_taken_as_uniform)) {
    return row * starts_[1];
  }
  if (csr_ && packed_ && quirks_.has(query_offsets_as_indptr)) {
    return first_queries_[row];
  }
  return starts_[row];
}

int64_t PageWalker::length_of(int64_t row) const {
  if (!csr_) {
    return lengths_[row];
  }
  const int64_t pages = starts_[row + 1] - starts_[row];
  if (pages == 0) {
    return quirks_.has(empty_list_taken_as_one_page) ? page_size_ : 0;
  }
  int64_t last = lengths_[quirks_.has(last_page_len_of_first_sequence) ? 0 : row];
  if (quirks_.has(last_page_len_modulo)) {
    last %= page_size_;
  } else if (quirks_.has(last_page_len_as_index)) {
    last = std::min(last + 1, page_size_);
  }
  return (pages - 1) * page_size_ + last;
}

int64_t PageWalker::keys_visited(int64_t length) const {
  const int64_t tail = length % page_size_;
  const bool has_several_pages = length > page_size_;
  switch (quirks_.fault) {
    case last_page_read_whole:
      return round_up(length, page_size_);
    case partial_last_page_dropped:
      return has_several_pages ? length - tail : length;
    case full_last_page_dropped:
      return has_several_pages && tail == 0 && page_size_ > 1 ? length - page_size_ : length;
    case one_key_page_dropped:
      return has_several_pages && tail == 1 ? length - 1 : length;
    case empty_sequence_reads_a_slot:
      return std::max<int64_t>(length, 1);
    default:
      return length;
  }
}

// A real kernel would read past the table. Here that memory is taken to hold 0.
int64_t PageWalker::id_at(int64_t place) const {
  return place < std::ssize(ids_) ? ids_[place] : 0;
}

std::vector<int64_t> PageWalker::pages_of(int64_t row, int64_t count) const {
  const int64_t first = first_entry(row);
  std::vector<int64_t> pages;
  for (int64_t entry = 0; entry < count; ++entry) {
    if (quirks_.has(table_ignored)) {
      pages.push_back(first + entry);
    } else if (quirks_.has(pages_taken_as_consecutive)) {
      pages.push_back(id_at(first) + entry);
    } else {
      const int64_t held = quirks_.has(late_entries_wrap) ? entry % quirks_.limit : entry;
      pages.push_back(narrowed(id_at(first + held), quirks_));
    }
  }
  if (quirks_.has(full_pages_sorted) && count > 0) {
    std::sort(pages.begin(), pages.end() - 1);
  }
  const int64_t common = std::min(count, std::ssize(previous_pages_));
  if (quirks_.has(shared_prefix_overrun) && common > 0 && pages[0] == previous_pages_[0]) {
    std::copy_n(previous_pages_.begin(), common, pages.begin());
  }
  return pages;
}

Slot PageWalker::slot_of(const std::vector<int64_t>& pages, int64_t key) const {
  const auto page_at = [&](int64_t entry) { return pages[std::min(entry, std::ssize(pages) - 1)]; };
  const Slot right{pages[key / page_size_], key % page_size_};
  switch (quirks_.fault) {
    case page_turns_a_key_early:
      return {page_at((key + 1) / page_size_), right.offset};
    case page_size_taken_as_power_of_two: {
      const auto size = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(page_size_)));
      return {page_at(key / size), key % size};
    }
    case one_lookup_for_each_tile: {
      const int64_t start = key - key % quirks_.limit;
      return {page_at(start / page_size_), start % page_size_ + key - start};
    }
    case late_slots_wrap:
      return {right.page, right.offset % quirks_.limit};
    case slot_number_narrowed: {
      const int64_t number = (right.page * page_size_ + right.offset) % quirks_.limit;
      return {number / page_size_, number % page_size_};
    }
    default:
      return right;
  }
}

bool PageWalker::skips(const Slot& slot) const {
  return (quirks_.has(page_zero_taken_as_absent) && slot.page == 0) ||
         (quirks_.has(shared_page_visited_once) && visited_pages_.contains(slot.page)) ||
         (quirks_.has(one_tile_for_each_page) && slot.offset >= quirks_.tile_keys);
}

std::vector<Slot> PageWalker::loads_past(int64_t row, int64_t length) const {
  const int64_t row_slots = (starts_[row + 1] - starts_[row]) * page_size_;
  const int64_t page_end = round_up(length, page_size_);
  int64_t first = length;
  int64_t end = length;
  if (quirks_.has(unused_values_times_zero) || quirks_.has(unused_keys_masked_by_adding)) {
    end = page_end;
  } else if (quirks_.has(unused_pages_times_zero)) {
    first = page_end;
    end = round_up(length, quirks_.tile_keys);
  } else if (quirks_.has(next_page_loaded_ahead) || quirks_.has(only_negative_entries_guarded)) {
    first = page_end;
    end = page_end + 1;
  }
  std::vector<Slot> slots;
  for (int64_t key = first; key < std::min(end, row_slots); ++key) {
    const int64_t page = id_at(starts_[row] + key / page_size_);
    if (page < 0 && quirks_.has(only_negative_entries_guarded)) {
      continue;
    }
    if (page < 0 || page >= pool_pages_) {
      throw std::runtime_error("an illegal memory access was encountered");
    }
    slots.push_back({page, key % page_size_});
  }
  return slots;
}

SequenceWalk PageWalker::walk(int64_t n) {
  const int64_t row = row_of(n);
  SequenceWalk walk{.length = length_of(quirks_.has(table_row_by_query_token) ? n : row)};
  const int64_t visited = keys_visited(walk.length);
  const std::vector<int64_t> pages = pages_of(row, round_up(visited, page_size_) / page_size_);
  for (int64_t key = 0; key < visited; ++key) {
    const Slot slot = slot_of(pages, key);
    if (skips(slot)) {
      continue;
    }
    walk.keys.push_back(slot);
    const bool unmapped = quirks_.has(table_ignored_for_values);
    walk.values.push_back({unmapped ? starts_[row] + key / page_size_ : slot.page, slot.offset});
  }
  walk.loaded_in_vain = loads_past(row, walk.length);
  visited_pages_.insert(pages.begin(), pages.end());
  previous_pages_ = pages;
  return walk;
}

}  // namespace attncheck::faults
