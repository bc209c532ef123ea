#include "reference/fast/panel.h"

#include <algorithm>
#include <vector>

#include "reference/fast/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/fast/panel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
constexpr int64_t kLanes = hn::MaxLanes(Doubles());
// The sums of a tile fill half of the vector registers: 4x4 of 32, or 4x2 of 16.
constexpr int kTileRows = 4;
constexpr int kTileVectors = kLanes == 8 ? 4 : 2;

template <int kRows, int kVectors>
HWY_INLINE void multiply_tile(const Strided& a, int64_t row, const double* b, int64_t width,
                              double* c, Into into) {
  const Doubles d;
  hn::Vec<Doubles> sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    const double* place = c + (row + i / kVectors) * width + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = into == Into::add ? hn::LoadU(d, place) : hn::Zero(d);
  }
  const double* column = a.data + row * a.row_stride;
  for (int64_t k = 0; k < a.columns; ++k, column += a.column_stride, b += width) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const auto factor = hn::Set(d, column[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(factor, hn::LoadU(d, b + v * kLanes), sums[r][v]);
      }
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    double* place = c + (row + i / kVectors) * width + i % kVectors * kLanes;
    hn::StoreU(sums[i / kVectors][i % kVectors], d, place);
  }
}

template <int kVectors>
void multiply_columns(const Strided a, const double* b, int64_t width, double* c, Into into) {
  int64_t row = 0;
  for (; row + kTileRows <= a.rows; row += kTileRows) {
    multiply_tile<kTileRows, kVectors>(a, row, b, width, c, into);
  }
  for (; row < a.rows; ++row) {
    multiply_tile<1, kVectors>(a, row, b, width, c, into);
  }
}

void panel_product(const Strided& a, const double* b, int64_t width, double* c, Into into) {
  int64_t column = 0;
  for (; column + kTileVectors * kLanes <= width; column += kTileVectors * kLanes) {
    multiply_columns<kTileVectors>(a, b + column, width, c + column, into);
  }
  for (; column < width; column += kLanes) {
    multiply_columns<1>(a, b + column, width, c + column, into);
  }
}

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::reference::fast {

HWY_EXPORT(panel_product);

void multiply_panel(const Strided& a, const double* b, int64_t width, double* c, Into into) {
  HWY_DYNAMIC_DISPATCH(panel_product)(a, b, width, c, into);
}

void multiply(int64_t rows, int64_t depth, int64_t columns, const double* a, const double* b,
              double* c) {
  thread_local std::vector<double> b_panel;
  thread_local std::vector<double> c_panel;
  for (int64_t first = 0; first < columns; first += kPanelWidth) {
    const int64_t count = std::min(kPanelWidth, columns - first);
    const int64_t width = panel_width_for(count);
    const Strided left{a, rows, depth, depth, 1};
    if (width == columns) {
      multiply_panel(left, b, width, c, Into::overwrite);
      return;
    }
    b_panel.assign(depth * width, 0);
    c_panel.resize(rows * width);
    for (int64_t k = 0; k < depth; ++k) {
      std::copy_n(b + k * columns + first, count, &b_panel[k * width]);
    }
    multiply_panel(left, b_panel.data(), width, c_panel.data(), Into::overwrite);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(&c_panel[row * width], count, c + row * columns + first);
    }
  }
}

}  // namespace attncheck::reference::fast
#endif
