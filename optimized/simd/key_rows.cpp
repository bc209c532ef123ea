#include "optimized/simd/key_rows.h"

#include <algorithm>

namespace attncheck::simd {

RowList list_rows(Source tile, int64_t count, RowAddresses<float>& addresses) {
  for (int64_t row = 0; row < count; ++row) {
    addresses[row] = tile[row];
  }
  return RowList(addresses).first(count);
}

KeyRows::KeyRows(const Heads& pool, int64_t head, std::span<const int64_t> pages, int64_t count)
    : first_page_(pool.at(0, head)),
      page_stride_(pool.batch_stride),
      pages_(pages),
      count_(count) {}

Rows KeyRows::run_at(int64_t first, int64_t rows) const {
  const int64_t slots = first_page_.count;
  const int64_t slot = first % slots;
  return first_page_.moved(pages_[first / slots] * page_stride_)
      .slice(slot, std::min(rows, slots - slot));
}

template <class T>
void KeyRows::locate(int64_t first, int64_t rows, RowAddresses<T>& addresses) const {
  const int64_t row_bytes = first_page_.stride * byte_size(first_page_.dtype);
  for (int64_t row = 0; row < rows;) {
    const Rows run = run_at(first + row, rows - row);
    for (int64_t slot = 0; slot < run.count; ++slot) {
      addresses[row++] = reinterpret_cast<const T*>(run.data + slot * row_bytes);
    }
  }
}

Source KeyRows::tile(int64_t first, int64_t rows) {
  if (const Rows run = run_at(first, rows); run.count == rows && run.is_padded_floats()) {
    return run.in_place();
  }
  if (spare_.data() == nullptr) {
    spare_ = Buffer(std::min(kKeyTile, count_), width(), 0);
  }
  for (int64_t row = 0; row < rows;) {
    const Rows run = run_at(first + row, rows - row);
    run.read(spare_.from(row));
    row += run.count;
  }
  return spare_;
}

RowList KeyRows::list(int64_t first, int64_t rows) {
  if (!first_page_.is_padded_floats()) {
    return list_rows(tile(first, rows), rows, listed_);
  }
  locate(first, rows, listed_);
  return RowList(listed_).first(rows);
}

Upcoming KeyRows::upcoming(int64_t first, int64_t rows) const {
  if (first >= count_) {
    return {};
  }
  return run_at(first, std::min(rows, count_ - first)).upcoming(0, rows);
}

UpcomingRows KeyRows::upcoming_rows(int64_t first, int64_t rows) {
  if (first >= count_ || first_page_.step != 1) {
    return {};
  }
  rows = std::min(rows, count_ - first);
  locate(first, rows, upcoming_);
  return {std::span(upcoming_).first(rows), width() * byte_size(first_page_.dtype)};
}

}  // namespace attncheck::simd
