// Steps between one vector and the listed rows of a grid, such as the keys that a query sees.
#pragma once

#include <array>
#include <vector>

#include "core/vector_loops.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

// x·row for each listed row.
template <class T>
std::vector<T> dots_with(const T* x, const Grid<T>& grid, const std::vector<int64_t>& listed) {
  std::vector<T> products(listed.size());
  vectorized([&] {
    for (size_t i = 0; i < listed.size(); ++i) {
      products[i] = dot(x, grid[listed[i]], grid.columns);
    }
  });
  return products;
}

// sum += Σ weight·row
template <class T>
void add_weighted_rows(T* sum, const std::vector<T>& weights, const Grid<T>& grid,
                       const std::vector<int64_t>& listed) {
  vectorized([&] {
    // Four rows at a time, since each pass over `sum` waits for the one before.
    size_t i = 0;
    for (; i + 4 <= listed.size(); i += 4) {
      const std::array w = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
      const std::array rows = {grid[listed[i]], grid[listed[i + 1]], grid[listed[i + 2]],
                               grid[listed[i + 3]]};
#pragma omp simd
      for (int64_t c = 0; c < grid.columns; ++c) {
        sum[c] += (w[0] * rows[0][c] + w[1] * rows[1][c]) + (w[2] * rows[2][c] + w[3] * rows[3][c]);
      }
    }
    for (; i < listed.size(); ++i) {
      add_scaled(sum, weights[i], grid[listed[i]], grid.columns);
    }
  });
}

// row += weight·x for each listed row.
template <class T>
void add_to_listed_rows(Grid<T>& grid, const std::vector<int64_t>& listed,
                        const std::vector<T>& weights, const T* x) {
  vectorized([&] {
    for (size_t i = 0; i < listed.size(); ++i) {
      add_scaled(grid[listed[i]], weights[i], x, grid.columns);
    }
  });
}

}  // namespace attncheck::loop
