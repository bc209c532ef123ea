// How the paged kernel follows a table, in either spelling, to the slots that hold its keys.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "core/problem.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

// A faulty kernel's page may lie outside the pool, and its slot past the end of the page.
struct Slot {
  int64_t page;
  int64_t offset;
};

struct SequenceWalk {
  std::vector<Slot> keys;
  std::vector<Slot> values;
  std::vector<Slot> loaded_in_vain;  // read, though they take no weight
  int64_t length = 0;                // by which queries get their positions
};

class PageWalker {
 public:
  PageWalker(const Problem& paged, const Quirks& quirks);

  int64_t sequences() const { return std::ssize(query_counts_); }
  int64_t first_query(int64_t n) const { return first_queries_[n]; }
  const std::vector<int64_t>& query_counts() const { return query_counts_; }

  // For each sequence in turn. Throws where a real kernel would touch memory far outside the pool.
  SequenceWalk walk(int64_t n);

 private:
  int64_t row_of(int64_t n) const;
  int64_t first_entry(int64_t row) const;
  int64_t length_of(int64_t row) const;
  int64_t keys_visited(int64_t length) const;
  int64_t id_at(int64_t place) const;
  std::vector<int64_t> pages_of(int64_t row, int64_t count) const;
  Slot slot_of(const std::vector<int64_t>& pages, int64_t key) const;
  bool skips(const Slot& slot) const;
  std::vector<Slot> loads_past(int64_t row, int64_t length) const;

  const Quirks& quirks_;
  int64_t pool_pages_;
  int64_t page_size_;
  bool packed_;
  bool csr_;
  std::vector<int64_t> first_queries_;
  std::vector<int64_t> query_counts_;
  std::vector<int64_t> ids_;      // all rows, end to end
  std::vector<int64_t> starts_;   // of each row in `ids_`, and then their end
  std::vector<int64_t> lengths_;  // kv_len, or kv_last_page_len
  std::vector<int64_t> previous_pages_;
  std::set<int64_t> visited_pages_;
};

}  // namespace attncheck::faults
