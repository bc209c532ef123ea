// Laying a plain softmax problem out in pages, as untidily as a server does.
#pragma once

#include "core/presentations/page_table.h"
#include "core/problem.h"

namespace attncheck {

struct Paging {
  enum class Stale { zeros, loud, nan };

  int64_t page_size = 1;
  int64_t pages = 1;  // the pool grows past this if it has to
  int64_t width = 1;  // and so does the table
  bool csr = false;
  bool shuffled = true;
  Stale stale = Stale::loud;  // what unused slots hold
  bool wild_entries = false;  // whether unused entries point outside the pool
  uint64_t seed = 0;
};

// The least pool and table that hold the problem with no page shared.
int64_t pages_needed(const Problem& plain, int64_t page_size);
int64_t width_needed(const Problem& plain, int64_t page_size);

// A sequence shares the pages at its start in which it agrees with the one before it.
PageTable place_pages(const Problem& plain, const Paging& paging);

// Whether the table has the problem's lengths, and shares only pages that agree in it.
bool can_hold(const PageTable& table, const Problem& plain);

// Throws Unsupported if the pools would not fit in memory.
Case paged_case(const Problem& plain, const Paging& paging, const PageTable& table);

inline Case paged_case(const Problem& plain, const Paging& paging) {
  return paged_case(plain, paging, place_pages(plain, paging));
}

}  // namespace attncheck
