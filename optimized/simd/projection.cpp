#include "optimized/simd/projection.h"

#include <algorithm>

#include "core/parallel.h"
#include "optimized/common/parallel.h"

namespace attncheck::simd {
namespace {

// The columns of one block of a product.
constexpr int64_t kPanel = 4 * kLanes;

// Calls `visit(part, row, column)` on each head's part of a block of the matrix [B·L, H·D].
template <class Visitor>
void for_each_part(const Heads& heads, int64_t head_count, int64_t skip, int64_t first,
                   int64_t count, const Visitor& visit) {
  const int64_t length = heads.first.count - skip;
  for (int64_t row = 0; row < count;) {
    const int64_t token = (first + row) % length;
    const int64_t run = std::min(count - row, length - token);
    for (int64_t h = 0; h < head_count; ++h) {
      visit(heads.at((first + row) / length, h).slice(skip + token, run), row,
            h * heads.first.width);
    }
    row += run;
  }
}

}  // namespace

Projection::Projection(const Rows& weight, const Tensor* bias)
    : inputs_(weight.width),
      outputs_(weight.count),
      panels_(Buffer::uninitialized(blocks_of(kPanel, outputs_) * inputs_,
                                    std::min(kPanel, outputs_))) {
  parallel_for(blocks_of(kPanel, outputs_), inputs_ * outputs_, [&](int64_t index) {
    const Target panel = panels_.from(index * inputs_);
    const int64_t units = std::min(kPanel, outputs_ - index * kPanel);
    if (units % kLanes != 0) {
      std::fill_n(panel.data, inputs_ * panel.stride, 0.0F);
    }
    weight.slice(index * kPanel, units).read_transposed(panel);
  });
  if (bias != nullptr) {
    bias_ = Buffer(1, outputs_, 0);
    Rows::of(*bias).read(bias_);
  }
}

void Projection::apply(Source x, int64_t rows, Target y, Upcoming upcoming) const {
  for (int64_t first = 0; first < outputs_; first += kPanel) {
    const Source bias = {bias_.data() != nullptr ? bias_.data() + first : nullptr, 0};
    multiply({rows, padded(std::min(kPanel, outputs_ - first)), inputs_, as_is(x),
              panels_.from(first / kPanel * inputs_), y.from(0, first), bias},
             first == 0 ? upcoming : Upcoming());
  }
}

void for_each_row_block(int64_t rows, double work_per_row,
                        const std::function<void(int64_t, int64_t)>& task) {
  // Equal shares of the rows, not of the blocks. No row's result depends on its block.
  const int64_t shares = std::min<int64_t>(thread_count(), blocks_of(kRowBlock, rows));
  parallel_for(shares, rows * work_per_row, [&](int64_t share) {
    const int64_t end = rows * (share + 1) / shares;
    for (int64_t first = rows * share / shares; first < end; first += kRowBlock) {
      task(first, std::min(kRowBlock, end - first));
    }
  });
}

void scatter_to_heads(Source block, int64_t first, int64_t count, int64_t head_count, int64_t skip,
                      const Heads& heads) {
  for_each_part(
      heads, head_count, skip, first, count,
      [&](const Rows& part, int64_t row, int64_t column) { part.write(block.from(row, column)); });
}

void gather_from_heads(const Heads& heads, int64_t head_count, int64_t first, int64_t count,
                       Target block) {
  for_each_part(
      heads, head_count, 0, first, count,
      [&](const Rows& part, int64_t row, int64_t column) { part.read(block.from(row, column)); });
}

}  // namespace attncheck::simd
