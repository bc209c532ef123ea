#include "properties/presentations/paging_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/presentations/page_pools.h"
#include "core/presentations/paged_cache.h"

namespace attncheck {
namespace {

// Rewrites one sequence's length and pages.
using TableEdit = std::function<void(const PageTable& right, int64_t n, PageTable& wrong)>;

std::string slot_of(const PageTable& table, int64_t sequence, int64_t key) {
  const int64_t entry = key / table.page_size;
  return fmt::format("{}: page {}, slot {}", table.entry_name(sequence, entry),
                     table.pages[sequence][entry], key % table.page_size);
}

std::optional<std::string> first_difference(const PageTable& right, const PageTable& wrong) {
  for (int64_t n = 0; n < right.sequences(); ++n) {
    const int64_t entry =
        std::ranges::mismatch(right.pages[n], wrong.pages[n]).in1 - right.pages[n].begin();
    const int64_t key = std::min({entry * right.page_size, right.lengths[n], wrong.lengths[n]});
    if (key < std::max(right.lengths[n], wrong.lengths[n])) {
      return fmt::format("first in sequence {}, at {}", n, slot_of(right, n, key));
    }
  }
  return std::nullopt;
}

TableEdit with_lengths(const std::function<int64_t(int64_t keys, int64_t page_size)>& length) {
  return [=](const PageTable& right, int64_t n, PageTable& wrong) {
    wrong.lengths[n] = std::max<int64_t>(0, length(right.lengths[n], right.page_size));
    wrong.pages[n].resize(pages_for(wrong.lengths[n], right.page_size));
  };
}

TableEdit with_ids(const std::function<int64_t(const PageTable&, int64_t n, int64_t entry)>& id) {
  return [=](const PageTable& right, int64_t n, PageTable& wrong) {
    for (int64_t entry = 0; entry < std::ssize(right.pages[n]); ++entry) {
      wrong.pages[n][entry] = id(right, n, entry);
    }
  };
}

std::vector<std::pair<std::string, TableEdit>> table_edits(int64_t pool) {
  std::vector<std::pair<std::string, TableEdit>> edits = {
      {"each last page read to its end, past the sequence's length",
       with_lengths([](int64_t keys, int64_t size) { return pages_for(keys, size) * size; })},
      {"a last page that is dropped unless it is full",
       with_lengths([](int64_t keys, int64_t size) { return keys / size * size; })},
      {"a last page that is dropped if it is full", with_lengths([](int64_t keys, int64_t size) {
         return keys % size == 0 ? keys - size : keys;
       })},
      {"pages taken to follow each sequence's first one in the pool",
       with_ids([=](const PageTable& table, int64_t n, int64_t entry) {
         return (table.pages[n][0] + entry) % pool;
       })},
      {"a table that is ignored, with entry i taken as page i",
       with_ids([=](const PageTable&, int64_t, int64_t entry) { return entry % pool; })},
      {"every sequence reading the pages of sequence 0",
       with_ids([](const PageTable& table, int64_t n, int64_t entry) {
         return table.pages[entry < std::ssize(table.pages[0]) ? 0 : n][entry];
       })}};
  for (const int bits : {16, 15, 8}) {
    edits.emplace_back(fmt::format("page ids cut to {} bits", bits),
                       with_ids([=](const PageTable& table, int64_t n, int64_t entry) {
                         return table.pages[n][entry] % (int64_t{1} << bits);
                       }));
  }
  return edits;
}

}  // namespace

SequenceRow::SequenceRow(const Problem& plain, const Shape& row) : sequence(row[0]), query(row[2]) {
  if (const Tensor* offsets = plain.find("cu_seqlens")) {
    const std::vector<double> starts = offsets->values();
    sequence = std::ranges::upper_bound(starts, static_cast<double>(query)) - starts.begin() - 1;
    query -= static_cast<int64_t>(starts[sequence]);
    const Shape lengths = key_counts(plain.inputs);
    for (int64_t n = 0; n < sequence; ++n) {
      first_key += lengths[n];
    }
  }
}

std::vector<Misreading> misread_tables(const Problem& plain) {
  const Problem& paged = as_read(plain);
  const PageTable right = read_page_table(paged.inputs);
  std::vector<Misreading> misreadings;
  for (const auto& [description, edit] : table_edits(paged.dim("P"))) {
    PageTable wrong = right;
    for (int64_t n = 0; n < right.sequences(); ++n) {
      edit(right, n, wrong);
    }
    if (const auto place = first_difference(right, wrong)) {
      Case misread{plain.variant->name, plain.given, spell_as_csr(wrong)};
      misread.inputs.insert(paged.inputs.begin(), paged.inputs.end());
      misread.inputs.erase(kBlockTable);
      misread.inputs.erase("kv_len");
      misreadings.push_back({description, *place, misread});
    }
  }
  return misreadings;
}

std::string describe_slot(const Problem& plain, const Shape& row, std::optional<int64_t> key) {
  const PageTable table = read_page_table(as_read(plain).inputs);
  const SequenceRow where(plain, row);
  const int64_t n = where.sequence;
  const int64_t own = key ? *key - where.first_key : -1;
  if (own >= 0 && own < table.lengths[n]) {
    return fmt::format("that is key {} of sequence {}, at {}", own, n, slot_of(table, n, own));
  }
  if (table.lengths[n] == 0) {
    return fmt::format("that row is of sequence {}, which has no page", n);
  }
  return fmt::format("that row is of sequence {}, whose last key is at {}", n,
                     slot_of(table, n, table.lengths[n] - 1));
}

Picture picture_page_table(const Problem& plain, const Shape& row) {
  // Ids of five digits are still legible.
  constexpr int64_t kMostSequences = 12;
  constexpr int64_t kMostEntries = 12;
  const PageTable table = read_page_table(as_read(plain).inputs);
  const int64_t n = SequenceRow(plain, row).sequence;
  const int64_t width = std::max(paging_of(plain).width, width_needed(plain, table.page_size));
  const int64_t first = std::max<int64_t>(0, n + 1 - kMostSequences);
  const int64_t first_entry = std::max<int64_t>(0, std::ssize(table.pages[n]) - kMostEntries);
  Picture picture{fmt::format("Page table, with {} keys in a page. The worst row is of sequence {}",
                              table.page_size, n),
                  "pages",
                  {"sequence", first, 1, std::min(kMostSequences, table.sequences() - first)},
                  {"entry", first_entry, 1, std::min(kMostEntries, width - first_entry)}};
  for (int64_t sequence = first; sequence < first + picture.rows.count; ++sequence) {
    const Shape& pages = table.pages[sequence];
    std::vector<double>& ids = picture.values.emplace_back();
    for (int64_t entry = first_entry; entry < first_entry + picture.columns.count; ++entry) {
      ids.push_back(entry < std::ssize(pages) ? static_cast<double>(pages[entry]) : NAN);
    }
  }
  return picture;
}

}  // namespace attncheck
