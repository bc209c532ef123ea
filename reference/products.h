// The matrix products of the formulas, for row-major matrices.
#pragma once

#include <cstdint>

namespace attncheck::reference {

// Of a [rows, depth] · b [depth, columns].
struct ProductSize {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

// Unless it is null, `squares` gets the sums of the squares of the same terms.
void multiply_f64(ProductSize size, const double* a, const double* b, double* sums,
                  double* squares);

enum class Factor { as_it_is, transposed };

// Works in pairs of doubles, which is more exact than long double is on x86, and faster. Returns
// false, with `sums` left unfinished, for a product that is too thin to gain or that holds a value
// which pairs cannot carry.
bool multiply_in_pairs(ProductSize size, const long double* a, const long double* b, Factor b_is,
                       long double* sums);

}  // namespace attncheck::reference
