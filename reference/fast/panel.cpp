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

template <class T, int kRows, int kVectors>
HWY_INLINE void multiply_tile(const StridedOf<T>& a, int64_t row, const T* b, int64_t width, T* c,
                              Into into) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  hn::Vec<decltype(d)> sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    const T* place = c + (row + i / kVectors) * width + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = into == Into::add ? hn::LoadU(d, place) : hn::Zero(d);
  }
  const T* column = a.data + row * a.row_stride;
  for (int64_t k = 0; k < a.columns; ++k, column += a.column_stride, b += width) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const auto factor = hn::Set(d, column[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(factor, hn::LoadU(d, b + v * kLanes), sums[r][v]);
      }
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    T* place = c + (row + i / kVectors) * width + i % kVectors * kLanes;
    hn::StoreU(sums[i / kVectors][i % kVectors], d, place);
  }
}

template <class T, int kRows, int kVectors>
void multiply_columns(const StridedOf<T> a, const T* b, int64_t width, T* c, Into into) {
  int64_t row = 0;
  for (; row + kRows <= a.rows; row += kRows) {
    multiply_tile<T, kRows, kVectors>(a, row, b, width, c, into);
  }
  for (; row + 4 <= a.rows; row += 4) {
    multiply_tile<T, 4, kVectors>(a, row, b, width, c, into);
  }
  for (; row < a.rows; ++row) {
    multiply_tile<T, 1, kVectors>(a, row, b, width, c, into);
  }
}

// A tile's sums fill up to three quarters of the vector registers: 32 of the widest, or else 16.
constexpr bool kWidest = hn::MaxLanes(hn::ScalableTag<double>()) == 8;

void panel_product(const Strided& a, const double* b, int64_t width, double* c, Into into) {
  constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<double>());
  constexpr int kVectors = kWidest ? 4 : 2;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
    multiply_columns<double, 6, kVectors>(a, b + column, width, c + column, into);
  }
  for (; column < width; column += kLanes) {
    multiply_columns<double, 6, 1>(a, b + column, width, c + column, into);
  }
}

void narrow_panel_product(const StridedOf<float>& a, const float* b, float* c, Into into) {
  constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<float>());
  for (int64_t column = 0; column < kPanelWidth; column += 2 * kLanes) {
    multiply_columns<float, kWidest ? 8 : 6, 2>(a, b + column, kPanelWidth, c + column, into);
  }
}

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::reference::fast {

HWY_EXPORT(panel_product);
HWY_EXPORT(narrow_panel_product);

void multiply_panel(const Strided& a, const double* b, int64_t width, double* c, Into into) {
  HWY_DYNAMIC_DISPATCH(panel_product)(a, b, width, c, into);
}

void multiply_panel(const StridedOf<float>& a, const float* b, int64_t /*width*/, float* c,
                    Into into) {
  HWY_DYNAMIC_DISPATCH(narrow_panel_product)(a, b, c, into);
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
