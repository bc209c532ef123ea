#include "optimized/common/descale_layout.h"

#include <algorithm>

#include "core/params.h"
#include "core/tensor.h"

namespace attncheck {

DescaleLayout DescaleLayout::of(const Params& params, std::span<const int64_t> shape) {
  const std::string kind = params.word("descale");
  if (kind == "tensor") {
    return {};
  }
  if (kind == "head") {
    return {.sequence_stride = shape[1], .head = {1, 1}};
  }
  Shape blocks = kind == "block" ? params.integers("descale_block") : Shape{1, 1, 1, UINT32_MAX};
  blocks.resize(4, blocks[0]);
  const Shape strides = row_major_strides(Shape(shape.begin(), shape.end()));
  const auto axis = [&](int index) {
    return Axis{strides[index],
                static_cast<uint32_t>(std::min<int64_t>(blocks[index], UINT32_MAX))};
  };
  return {.outer = axis(0), .head = axis(1), .row = axis(2), .channel = axis(3)};
}

}  // namespace attncheck
