// Which entry of a contiguous descale belongs to an element of k or v.
#pragma once

#include <cstdint>
#include <span>

namespace attncheck {

class Params;

struct DescaleLayout {
  struct Axis {
    int64_t stride = 0;
    uint32_t block = UINT32_MAX;  // this many indices share an entry

    // A GPU divides in 64 bits by a subroutine.
    constexpr int64_t offset(int64_t index) const {
      return static_cast<uint32_t>(index) / block * stride;
    }
  };

  int64_t sequence_stride = 0;
  Axis outer;  // a batch item or a page
  Axis head;
  Axis row;  // a token or a slot
  Axis channel;

  // For a descale of this shape, under the parameters `descale` and `descale_block`.
  static DescaleLayout of(const Params& params, std::span<const int64_t> shape);

  constexpr bool follows_rows() const { return channel.stride != 0; }

  // The entry of a row's first channel.
  constexpr int64_t first_entry(int64_t sequence, int64_t outer_index, int64_t head_index,
                                int64_t row_index) const {
    return sequence * sequence_stride + outer.offset(outer_index) + head.offset(head_index) +
           row.offset(row_index);
  }
};

}  // namespace attncheck
