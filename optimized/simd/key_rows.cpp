#include "optimized/simd/key_rows.h"

#include <algorithm>

namespace attncheck::simd {

RowList list_rows(Source tile, int64_t count, RowAddresses<float>& addresses) {
  for (int64_t row = 0; row < count; ++row) {
    addresses[row] = tile[row];
  }
  return RowList(addresses).first(count);
}

KeyRows::KeyRows(const Heads& pool, int64_t head, std::span<const int64_t> pages, int64_t count,
                 Buffer& spare, const Coding* coding, int64_t sequence)
    : first_page_(pool.at(0, head)),
      page_bytes_(pool.batch_stride * byte_size(first_page_.dtype)),
      row_bytes_(first_page_.stride * byte_size(first_page_.dtype)),
      pages_(pages),
      count_(count),
      spare_(spare),
      coding_(coding),
      sequence_(sequence),
      head_(head) {}

template <class Visit>
void KeyRows::each_run(int64_t first, int64_t rows, const Visit& visit) const {
  const int64_t slots = first_page_.count;
  int64_t entry = first / slots;
  int64_t slot = first % slots;
  for (int64_t row = 0; row < rows; ++entry, slot = 0) {
    const int64_t count = std::min(rows - row, slots - slot);
    visit(first_page_.data + pages_[entry] * page_bytes_ + slot * row_bytes_, row, count);
    row += count;
  }
}

Rows KeyRows::run_at(std::byte* start, int64_t count) const {
  return {start, first_page_.dtype, count, width(), first_page_.stride, first_page_.step};
}

Rows KeyRows::first_run(int64_t first, int64_t rows) const {
  const int64_t slots = first_page_.count;
  Rows run;
  each_run(first, std::min(rows, slots - first % slots),
           [&](std::byte* start, int64_t /*row*/, int64_t count) { run = run_at(start, count); });
  return run;
}

template <class T>
void KeyRows::locate(int64_t first, int64_t rows, RowAddresses<T>& addresses) const {
  const int64_t row_bytes = row_bytes_;
  each_run(first, rows, [&](const std::byte* start, int64_t row, int64_t count) {
    for (int64_t slot = 0; slot < count; ++slot) {
      addresses[row + slot] = reinterpret_cast<const T*>(start + slot * row_bytes);
    }
  });
}

void KeyRows::decode(int64_t first, int64_t rows) {
  const DescaleLayout& layout = coding_->layout;
  RowAddresses<std::byte> codes;
  locate(first, rows, codes);
  const float shared =
      layout.follows_rows() ? 1 : coding_->descales[layout.first_entry(sequence_, 0, head_, 0)];
  widen_codes(coding_->type, std::span(codes).first(rows), width(), shared, spare_);
  if (layout.follows_rows()) {
    apply_row_descales(first, rows);
  }
}

void KeyRows::apply_row_descales(int64_t first, int64_t rows) {
  const DescaleLayout& layout = coding_->layout;
  const int64_t slots = first_page_.count;
  for (int64_t key = first; key < first + rows; ++key) {
    int64_t entry = layout.first_entry(sequence_, pages_[key / slots], head_, key % slots);
    float* values = spare_[key - first];
    for (int64_t channel = 0; channel < width(); ++entry) {
      const float descale = coding_->descales[entry];
      for (const int64_t end = std::min(channel + layout.channel.block, width()); channel < end;
           ++channel) {
        values[channel] *= descale;
      }
    }
  }
}

Source KeyRows::tile(int64_t first, int64_t rows) {
  if (const Rows run = first_run(first, rows); run.count == rows && run.is_padded_floats()) {
    return run.in_place();
  }
  if (spare_.data() == nullptr) {
    spare_ = Buffer(std::min(kKeyTile, count_), width(), 0);
  }
  if (coding_ != nullptr) {
    decode(first, rows);
    return spare_;
  }
  each_run(first, rows, [&](std::byte* start, int64_t row, int64_t count) {
    run_at(start, count).read(spare_.from(row));
  });
  return spare_;
}

RowList KeyRows::list(int64_t first, int64_t rows) {
  if (!first_page_.is_padded_floats()) {
    return list_rows(tile(first, rows), rows, listed_);
  }
  locate(first, rows, listed_);
  return RowList(listed_).first(rows);
}

void KeyRows::read_pairs(int64_t first, int64_t rows, Target to) const {
  each_run(first, rows, [&](std::byte* start, int64_t row, int64_t count) {
    run_at(start, count).read_pairs(to.from(row));
  });
}

Upcoming KeyRows::upcoming(int64_t first, int64_t rows) const {
  if (first >= count_) {
    return {};
  }
  return first_run(first, std::min(rows, count_ - first)).upcoming(0, rows);
}

UpcomingRows KeyRows::upcoming_rows(int64_t first, int64_t rows) {
  if (first >= count_ || first_page_.step != 1) {
    return {};
  }
  rows = std::min(rows, count_ - first);
  locate(first, rows, upcoming_);
  return {std::span(upcoming_).first(rows),
          coding_ != nullptr ? coding_->row_bytes : width() * byte_size(first_page_.dtype)};
}

}  // namespace attncheck::simd
