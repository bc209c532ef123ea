#include "core/presentations/pager.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/hash.h"
#include "core/presentations/page_pools.h"
#include "core/presentations/pool_contents.h"

namespace attncheck {
namespace {

// Which sequence's keys each page holds.
class PageOwners {
 public:
  PageOwners(const Problem& plain, int64_t page_size)
      : keys_(keys_by_sequence(plain, "k")), page_size_(page_size) {
    for (const std::string& name : tensors_by_key(plain.inputs)) {
      contents_.push_back(keys_by_sequence(plain, name));
    }
  }

  // Whether this entry can use the page: it is free, or the keys that both have are equal.
  bool admit(int64_t page, int64_t sequence, int64_t entry) {
    const Place place{sequence, entry * page_size_};
    Place& owner = owners_.try_emplace(page, place).first->second;
    const int64_t common = std::min(count(owner), count(place));
    const auto agree = [&](const std::vector<Tensor>& all) {
      return same_bits(all[owner.sequence].slice(1, owner.first, owner.first + common),
                       all[sequence].slice(1, place.first, place.first + common));
    };
    if (owner != place && !std::ranges::all_of(contents_, agree)) {
      return false;
    }
    owner = count(place) > count(owner) ? place : owner;
    return true;
  }

 private:
  struct Place {
    int64_t sequence;
    int64_t first;  // key

    bool operator==(const Place&) const = default;
  };

  int64_t count(Place place) const {
    return std::min(page_size_, keys_[place.sequence].dim(1) - place.first);
  }

  std::vector<Tensor> keys_;
  std::vector<std::vector<Tensor>> contents_;
  int64_t page_size_;
  std::unordered_map<int64_t, Place> owners_;  // of those that share a page, the longest
};

// Every other one is from the top sixteenth, so that even a few pages of a large pool have large
// ids.
Shape shuffled_ids(int64_t pages, uint64_t seed) {
  Shape ids(pages);
  std::iota(ids.begin(), ids.end(), 0);
  for (int64_t i = pages - 1; i > 0; --i) {
    std::swap(ids[i], ids[mix(seed, i) % (i + 1)]);
  }
  const int64_t high = pages / 16;
  std::ranges::stable_partition(ids, [&](int64_t id) { return id >= pages - high; });
  Shape order;
  for (int64_t i = 0; i < pages - high; ++i) {
    if (i < high) {
      order.push_back(ids[i]);
    }
    order.push_back(ids[high + i]);
  }
  return order;
}

int64_t pool_pages(const Paging& paging, const PageTable& table) {
  int64_t pages = paging.pages;
  for (const Shape& ids : table.pages) {
    pages = ids.empty() ? pages : std::max(pages, std::ranges::max(ids) + 1);
  }
  return pages;
}

// For the entries that are not in use. Stale pages show best that one was followed.
Shape filler_ids(const Paging& paging, const PageTable& table, int64_t pages) {
  if (paging.wild_entries) {
    return {-1, INT32_MAX, pages};
  }
  std::vector<bool> used(pages);
  for (const Shape& ids : table.pages) {
    std::ranges::for_each(ids, [&](int64_t id) { used[id] = true; });
  }
  Shape stale;
  for (int64_t id = 0; id < pages; ++id) {
    if (!used[id]) {
      stale.push_back(id);
    }
  }
  return stale.empty() ? Shape{0} : stale;
}

}  // namespace

int64_t pages_needed(const Problem& plain, int64_t page_size) {
  int64_t pages = 0;
  for (const Tensor& keys : keys_by_sequence(plain, "k")) {
    pages += pages_for(keys.dim(1), page_size);
  }
  return std::max<int64_t>(pages, 1);
}

int64_t width_needed(const Problem& plain, int64_t page_size) {
  int64_t width = 1;
  for (const Tensor& keys : keys_by_sequence(plain, "k")) {
    width = std::max(width, pages_for(keys.dim(1), page_size));
  }
  return width;
}

PageTable place_pages(const Problem& plain, const Paging& paging) {
  PageOwners owners(plain, paging.page_size);
  PageTable table{paging.page_size, key_counts(plain.inputs)};
  const int64_t needed = pages_needed(plain, paging.page_size);
  Shape ids = shuffled_ids(std::max(paging.pages, needed), paging.seed);
  if (!paging.shuffled) {
    // At the end of the pool, where the large ids are.
    std::iota(ids.begin(), ids.begin() + needed, std::ssize(ids) - needed);
  }
  auto next = ids.begin();
  for (int64_t n = 0; n < table.sequences(); ++n) {
    Shape pages;
    bool shares = n > 0;
    for (int64_t entry = 0; entry < pages_for(table.lengths[n], table.page_size); ++entry) {
      shares = shares && entry < std::ssize(table.pages[n - 1]) &&
               owners.admit(table.pages[n - 1][entry], n, entry);
      pages.push_back(shares ? table.pages[n - 1][entry] : *next++);
      if (!shares) {
        owners.admit(pages.back(), n, entry);
      }
    }
    table.pages.push_back(pages);
  }
  return table;
}

bool can_hold(const PageTable& table, const Problem& plain) {
  if (key_counts(plain.inputs) != table.lengths) {
    return false;
  }
  PageOwners owners(plain, table.page_size);
  for (int64_t n = 0; n < table.sequences(); ++n) {
    for (int64_t entry = 0; entry < std::ssize(table.pages[n]); ++entry) {
      if (!owners.admit(table.pages[n][entry], n, entry)) {
        return false;
      }
    }
  }
  return true;
}

Case paged_case(const Problem& plain, const Paging& paging, const PageTable& table) {
  Case paged{.variant = plain.variant->name,
             .params = plain.given,
             .inputs = in_pools(plain, table, pool_pages(paging, table), paging.stale),
             .output_types = plain.output_types};
  paged.inputs.erase("kv_len");
  paged.inputs.erase("cu_seqlens_k");
  const int64_t width = std::max(paging.width, width_needed(plain, table.page_size));
  const Shape filler = filler_ids(paging, table, pool_pages(paging, table));
  paged.inputs.merge(paging.csr ? spell_as_csr(table) : spell_as_rows(table, width, filler));
  return paged;
}

}  // namespace attncheck
