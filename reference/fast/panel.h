// The oracle's f64 matrix products, vectorized for the CPU that runs them.
#pragma once

#include <cstdint>

namespace attncheck::reference::fast {

// A panel is a row-major matrix whose width is a multiple of kPanelStep, up to kPanelWidth: one
// to four of the widest vectors.
inline constexpr int64_t kPanelStep = 8;
inline constexpr int64_t kPanelWidth = 32;

inline int64_t panel_width_for(int64_t columns) {
  return (columns + kPanelStep - 1) / kPanelStep * kPanelStep;
}

template <class T>
struct StridedOf {
  const T* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  StridedOf transposed() const { return {data, columns, rows, column_stride, row_stride}; }

  // Another matrix of this shape.
  template <class U>
  StridedOf<U> like(const U* other) const {
    return {other, rows, columns, row_stride, column_stride};
  }
};

using Strided = StridedOf<double>;

enum class Into { overwrite, add };

// c = a·b or c += a·b, for panels b [a.columns, width] and c [a.rows, width].
void multiply_panel(const Strided& a, const double* b, int64_t width, double* c, Into into);

// The same in f32, for sums that are only bounds. `width` is kPanelWidth.
void multiply_panel(const StridedOf<float>& a, const float* b, int64_t width, float* c, Into into);

// c = a·b, for row-major a [rows, depth], b [depth, columns] and c [rows, columns].
void multiply(int64_t rows, int64_t depth, int64_t columns, const double* a, const double* b,
              double* c);

}  // namespace attncheck::reference::fast
