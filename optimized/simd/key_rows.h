// One head's keys or values where they lie: in one matrix, or in the pages of a pool.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "optimized/common/descale_layout.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {

// With 64 channels, a tile's scores, queries and sums together fill 48 KiB of first-level cache.
inline constexpr int64_t kKeyTile = 64;

// Room for the address of each row of a tile.
template <class T>
using RowAddresses = std::array<const T*, kKeyTile>;

RowList list_rows(Source tile, int64_t count, RowAddresses<float>& addresses);

// What the bytes of a quantized cache stand for.
struct Coding {
  DType type;  // e4m3 or q8_0
  int64_t row_bytes;
  std::vector<float> descales = {1};
  DescaleLayout layout = {};
};

// Each method takes up to a tile of rows.
class KeyRows {
 public:
  // Row j is row j mod S of matrix pages[j div S], where the matrices of `pool` have S rows. A
  // plain tensor is a pool with one long page for each batch item. Copies go to `spare`, which
  // starts empty and which heads may share. A pool of codes has a `coding`.
  KeyRows(const Heads& pool, int64_t head, std::span<const int64_t> pages, int64_t count,
          Buffer& spare, const Coding* coding = nullptr, int64_t sequence = 0);

  int64_t width() const { return first_page_.width; }

  // As padded floats with one stride: in place if one page holds them so, or else in a copy that
  // lasts until the next call.
  Source tile(int64_t first, int64_t rows);

  // As padded floats too, but in place even across pages.
  RowList list(int64_t first, int64_t rows);

  // As Rows::read_pairs.
  void read_pairs(int64_t first, int64_t rows, Target to) const;

  // These may reach past the last row. The first gives only what lies in the page of `first`.
  Upcoming upcoming(int64_t first, int64_t rows) const;
  UpcomingRows upcoming_rows(int64_t first, int64_t rows);

 private:
  // Calls visit(start, row, count) on each run of rows in one page. `row` counts from `first`.
  template <class Visit>
  void each_run(int64_t first, int64_t rows, const Visit& visit) const;
  Rows first_run(int64_t first, int64_t rows) const;
  Rows run_at(std::byte* start, int64_t count) const;

  template <class T>
  void locate(int64_t first, int64_t rows, RowAddresses<T>& addresses) const;

  void decode(int64_t first, int64_t rows);
  void apply_row_descales(int64_t first, int64_t rows);

  Rows first_page_;
  int64_t page_bytes_;  // from one to the next
  int64_t row_bytes_;
  std::span<const int64_t> pages_;
  int64_t count_;
  Buffer& spare_;
  const Coding* coding_;
  int64_t sequence_;
  int64_t head_;
  RowAddresses<float> listed_ = {};
  RowAddresses<std::byte> upcoming_ = {};
};

}  // namespace attncheck::simd
