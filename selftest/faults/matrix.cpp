#include "selftest/faults/matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/vector_loops.h"

namespace attncheck::faults {
namespace {

// A tensor core adds this many products to its accumulator at once, then truncates.
constexpr size_t kProductsPerStep = 16;

float truncate_to_f32(double value) {
  constexpr uint64_t kExtraFractionBits = (uint64_t{1} << 29) - 1;
  return static_cast<float>(
      std::bit_cast<double>(std::bit_cast<uint64_t>(value) & ~kExtraFractionBits));
}

// A block's sums stay in registers, in f64, and are then truncated to f32. Returns the first
// channel that is left.
template <size_t kWidth>
size_t add_in_blocks(std::span<float> sum, size_t first, std::span<const Term> terms) {
  for (; first + kWidth <= sum.size(); first += kWidth) {
    std::array<double, kWidth> block;
    std::copy_n(&sum[first], kWidth, block.begin());
    for (const Term term : terms) {
#pragma GCC unroll 32
      for (size_t c = 0; c < kWidth; ++c) {
        block[c] += double{term.weight} * term.row[first + c];
      }
    }
    std::ranges::transform(block, &sum[first], truncate_to_f32);
  }
  return first;
}

void add_and_truncate(std::span<float> sum, std::span<const Term> terms) {
  size_t done = add_in_blocks<32>(sum, 0, terms);
  done = add_in_blocks<8>(sum, done, terms);
  done = add_in_blocks<4>(sum, done, terms);
  add_in_blocks<1>(sum, done, terms);
}

using Floats4 = float __attribute__((vector_size(16)));
using Floats8 = float __attribute__((vector_size(32)));

// The channels from `first` to `end`, in one pass whose sums stay in registers. Parts that would
// pass the end overlap the one before, and work out the same numbers again.
template <class Part, size_t kLanes, size_t kParts>
void add_in_parts(float* sum, size_t first, size_t end, std::span<const Term> terms) {
  static_assert(sizeof(Part) == kLanes * sizeof(float));
  size_t starts[kParts];
  Part parts[kParts];
#pragma GCC unroll 8
  for (size_t p = 0; p < kParts; ++p) {
    starts[p] = std::min(first + p * kLanes, end - kLanes);
    Part part;
    std::memcpy(&part, sum + starts[p], sizeof part);
    parts[p] = part;
  }
  for (const Term term : terms) {
#pragma GCC unroll 8
    for (size_t p = 0; p < kParts; ++p) {
      Part row;
      std::memcpy(&row, term.row + starts[p], sizeof row);
      parts[p] += term.weight * row;
    }
  }
#pragma GCC unroll 8
  for (size_t p = 0; p < kParts; ++p) {
    const Part part = parts[p];
    std::memcpy(sum + starts[p], &part, sizeof part);
  }
}

void add_in_f32(std::span<float> sum, std::span<const Term> terms) {
  constexpr size_t kWidest = 64;
  for (size_t first = 0; first < sum.size(); first += kWidest) {
    const size_t end = std::min(first + kWidest, sum.size());
    if (end - first > 32) {
      add_in_parts<Floats8, 8, 8>(sum.data(), first, end, terms);
    } else if (end - first >= 8) {
      add_in_parts<Floats8, 8, 4>(sum.data(), first, end, terms);
    } else if (end - first >= 4) {
      add_in_parts<Floats4, 4, 2>(sum.data(), first, end, terms);
    } else {
      add_in_parts<float, 1, 3>(sum.data(), first, end, terms);
    }
  }
}

// As CUTLASS splits an operand: the larger part is truncated to TF32, and the rest is rounded.
std::pair<float, float> tf32_parts(float x) {
  constexpr uint32_t kKept = 0xffffe000;
  const float big = std::bit_cast<float>(std::bit_cast<uint32_t>(x) & kKept);
  return {big, std::bit_cast<float>((std::bit_cast<uint32_t>(x - big) + 0x1000U) & kKept)};
}

void add_in_three_tf32(std::span<float> sum, std::span<const Term> terms) {
  for (const Term term : terms) {
    const auto [big, small] = tf32_parts(term.weight);
    for (size_t c = 0; c < sum.size(); ++c) {
      const auto [other_big, other_small] = tf32_parts(term.row[c]);
      const float parts = small * other_big + big * other_small + big * other_big;
      // An infinity has no smaller part.
      const float whole = term.weight * term.row[c];
      sum[c] += std::isfinite(parts) ? parts : whole;
    }
  }
}

template <class Function>
Matrix mapped_in_vectors(Matrix matrix, Function function) {
  vectorized([values = std::span(matrix.values), function] {
    for (float& value : values) {
      value = function(value);
    }
  });
  return matrix;
}

// Quirks::cut and Quirks::stored of every element. The usual kernels need no choice for each.
Matrix as_cut(Matrix matrix, const Quirks& quirks) {
  if (!quirks.cuts()) {
    return matrix;
  }
  return mapped(std::move(matrix), [&](float x) { return quirks.cut(x); });
}

Matrix as_stored(Matrix matrix, const Quirks& quirks) {
  if (quirks.storage == DType::f32) {
    return matrix;
  }
  if (quirks.truncates_operands || quirks.cuts()) {
    return mapped(std::move(matrix), [&](float x) { return quirks.stored(x); });
  }
  if (quirks.storage == DType::bf16) {
    return mapped_in_vectors(std::move(matrix), [](float x) { return nearest_bf16(x); });
  }
  return mapped_in_vectors(std::move(matrix), [](float x) { return nearest_f16(x); });
}

}  // namespace

Matrix::Matrix(int64_t row_count, int64_t col_count)
    : rows(row_count), cols(col_count), values(row_count * col_count) {}

Matrix::Matrix(const Tensor& tensor)
    : cols(tensor.rank() == 0 ? 1 : tensor.dim(-1)), values(tensor.values<float>()) {
  rows = tensor.size() / cols;
}

Matrix Matrix::row_block(int64_t first, int64_t count) const {
  Matrix block(count, cols);
  std::copy_n(values.begin() + first * cols, count * cols, block.values.begin());
  return block;
}

Matrix Matrix::column_block(int64_t first, int64_t count) const {
  Matrix block(rows, count);
  for (int64_t i = 0; i < rows; ++i) {
    std::copy_n(row(i).begin() + first, count, block.row(i).begin());
  }
  return block;
}

void Matrix::paste(const Matrix& block, int64_t first_row, int64_t first_col) {
  for (int64_t i = 0; i < block.rows; ++i) {
    std::copy_n(block.row(i).begin(), block.cols, row(first_row + i).begin() + first_col);
  }
}

Matrix Matrix::transposed() const {
  // A band fills a cache line in each row of the result, whose rows may lie far apart.
  constexpr int64_t kBand = 16;
  Matrix result(cols, rows);
  for (int64_t first = 0; first < rows; first += kBand) {
    const int64_t end = std::min(first + kBand, rows);
    for (int64_t j = 0; j < cols; ++j) {
      for (int64_t i = first; i < end; ++i) {
        result.at(j, i) = at(i, j);
      }
    }
  }
  return result;
}

Matrix as_operand(Matrix matrix, const Quirks& quirks) {
  return quirks.rounds_operands ? as_cut(as_stored(std::move(matrix), quirks), quirks)
                                : std::move(matrix);
}

Matrix as_summand(Matrix matrix, const Quirks& quirks) {
  return quirks.rounds_summands ? as_cut(as_stored(std::move(matrix), quirks), quirks)
                                : std::move(matrix);
}

Matrix as_intermediate(Matrix matrix, const Quirks& quirks) {
  return quirks.rounds_intermediates ? as_stored(std::move(matrix), quirks) : std::move(matrix);
}

Matrix load_operand(const Tensor& tensor, const Quirks& quirks) {
  Matrix matrix(tensor);
  if (quirks.flush_to_zero) {
    matrix = mapped(std::move(matrix), [&](float x) { return quirks.flushed(x); });
  }
  return as_cut(std::move(matrix), quirks);
}

void store(const Tensor& output, Matrix matrix, const Quirks& quirks) {
  const bool converts =
      byte_size(output.dtype()) == 2 && (quirks.truncates_outputs || quirks.flushes_f16);
  if (!converts && !quirks.flush_to_zero && !quirks.has(Fault::nan_stored_as_zero)) {
    output.assign(matrix.values);
    return;
  }
  const auto written = [&](float x) {
    if (quirks.has(Fault::nan_stored_as_zero) && std::isnan(x)) {
      return 0.0F;
    }
    return quirks.flushed(converts ? quirks.stored(x) : x);
  };
  output.assign(mapped(std::move(matrix), written).values);
}

void add_terms(std::span<float> sum, std::span<const Term> terms, const Quirks& quirks) {
  if (quirks.three_tf32 && quirks.storage == DType::f32) {
    vectorized([=] { add_in_three_tf32(sum, terms); });
    return;
  }
  if (!quirks.truncating_sums) {
    vectorized([=] { add_in_f32(sum, terms); });
    return;
  }
  for (size_t first = 0; first < terms.size(); first += kProductsPerStep) {
    const auto step = terms.subspan(first, std::min(kProductsPerStep, terms.size() - first));
    vectorized([=] { add_and_truncate(sum, step); });
  }
}

void add_product(std::span<float> sum, std::span<const float> left, const Matrix& right,
                 int64_t first_col, const Quirks& quirks) {
  if (sum.empty()) {
    return;
  }
  // Whole steps of a tensor core.
  std::array<Term, 4 * kProductsPerStep> terms;
  for (size_t first = 0; first < left.size(); first += terms.size()) {
    const size_t count = std::min(terms.size(), left.size() - first);
    for (size_t i = 0; i < count; ++i) {
      terms[i] = {left[first + i], &right.row(first + i)[first_col]};
    }
    add_terms(sum, {terms.data(), count}, quirks);
  }
}

Matrix product(const Matrix& left, const Matrix& right, const Quirks& quirks) {
  Matrix result(left.rows, right.cols);
  for (int64_t i = 0; i < left.rows; ++i) {
    add_product(result.row(i), left.row(i), right, 0, quirks);
  }
  return as_intermediate(std::move(result), quirks);
}

Matrix plus(Matrix matrix, const Matrix& addend, const Quirks& quirks) {
  for (int64_t i = 0; i < matrix.rows; ++i) {
    const std::span<const float> row = addend.row(addend.rows == 1 ? 0 : i);
    for (int64_t j = 0; j < matrix.cols; ++j) {
      matrix.at(i, j) += row[j];
    }
  }
  return as_intermediate(std::move(matrix), quirks);
}

void softmax_in_place(std::span<float> scores) {
  const float maximum = *std::max_element(scores.begin(), scores.end());
  float total = 0;
  for (float& score : scores) {
    score = std::exp(score - maximum);
    total += score;
  }
  for (float& score : scores) {
    score /= total;
  }
}

Planes::Planes(const Tensor* tensor) {
  if (tensor == nullptr) {
    return;
  }
  values_ = tensor->values<float>();
  int64_t stride = 1;
  for (int back = 1; back <= tensor->rank(); ++back) {
    const int64_t size = tensor->dim(-back);
    strides_[strides_.size() - back] = size == 1 ? 0 : stride;
    stride *= size;
  }
}

Plane Planes::of(int64_t batch, int64_t head) const {
  if (values_.empty()) {
    return {};
  }
  return {&values_[batch * strides_[0] + head * strides_[1]], strides_[2], strides_[3]};
}

}  // namespace attncheck::faults
