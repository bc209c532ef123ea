#include "selftest/faults/matrix.h"

#include <algorithm>
#include <array>

namespace attncheck::faults {
namespace {

// A tensor core adds this many products to its accumulator at once, then truncates.
constexpr size_t kProductsPerStep = 16;

float truncate_to_f32(double value) {
  constexpr uint64_t kExtraFractionBits = (uint64_t{1} << 29) - 1;
  return static_cast<float>(
      std::bit_cast<double>(std::bit_cast<uint64_t>(value) & ~kExtraFractionBits));
}

// A block's sums stay in registers, as `Sum`, and are then truncated to f32. Returns the first
// channel that is left.
template <class Sum, size_t kWidth>
size_t add_in_blocks(std::span<float> sum, size_t first, std::span<const Term> terms) {
  for (; first + kWidth <= sum.size(); first += kWidth) {
    std::array<Sum, kWidth> block;
    std::copy_n(&sum[first], kWidth, block.begin());
    for (const Term term : terms) {
#pragma GCC unroll 32
      for (size_t c = 0; c < kWidth; ++c) {
        block[c] += static_cast<Sum>(term.weight) * term.row[first + c];
      }
    }
    if constexpr (std::is_same_v<Sum, float>) {
      std::ranges::copy(block, &sum[first]);
    } else {
      std::ranges::transform(block, &sum[first], truncate_to_f32);
    }
  }
  return first;
}

template <class Sum>
void add_in(std::span<float> sum, std::span<const Term> terms) {
  // Eight registers of 16 bytes.
  size_t done = add_in_blocks<Sum, 128 / sizeof(Sum)>(sum, 0, terms);
  done = add_in_blocks<Sum, 8>(sum, done, terms);
  done = add_in_blocks<Sum, 4>(sum, done, terms);
  add_in_blocks<Sum, 1>(sum, done, terms);
}

// As CUTLASS splits an operand: the larger part is truncated to TF32, and the rest is rounded.
std::pair<float, float> tf32_parts(float x) {
  constexpr uint32_t kKept = 0xffffe000;
  const float big = std::bit_cast<float>(std::bit_cast<uint32_t>(x) & kKept);
  return {big, std::bit_cast<float>((std::bit_cast<uint32_t>(x - big) + 0x1000U) & kKept)};
}

void add_in_three_tf32(std::span<float> sum, std::span<const Term> terms) {
  for (const Term& term : terms) {
    const auto [big, small] = tf32_parts(term.weight);
    for (size_t c = 0; c < sum.size(); ++c) {
      const auto [other_big, other_small] = tf32_parts(term.row[c]);
      const float parts = small * other_big + big * other_small + big * other_big;
      // An infinity has no smaller part.
      sum[c] += std::isfinite(parts) ? parts : term.weight * term.row[c];
    }
  }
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
  Matrix result(cols, rows);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) {
      result.at(j, i) = at(i, j);
    }
  }
  return result;
}

Matrix as_operand(Matrix matrix, const Quirks& quirks) {
  return mapped(std::move(matrix), [&](float x) { return quirks.operand(x); });
}

Matrix as_summand(Matrix matrix, const Quirks& quirks) {
  return mapped(std::move(matrix), [&](float x) { return quirks.summand(x); });
}

Matrix as_intermediate(Matrix matrix, const Quirks& quirks) {
  return mapped(std::move(matrix), [&](float x) { return quirks.intermediate(x); });
}

Matrix load_operand(const Tensor& tensor, const Quirks& quirks) {
  return mapped(Matrix(tensor), [&](float x) { return quirks.cut(quirks.flushed(x)); });
}

void store(const Tensor& output, Matrix matrix, const Quirks& quirks) {
  const bool converts =
      byte_size(output.dtype()) == 2 && (quirks.truncates_outputs || quirks.flushes_f16);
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
    add_in_three_tf32(sum, terms);
    return;
  }
  if (!quirks.truncating_sums) {
    add_in<float>(sum, terms);
    return;
  }
  for (size_t first = 0; first < terms.size(); first += kProductsPerStep) {
    add_in<double>(sum, terms.subspan(first, std::min(kProductsPerStep, terms.size() - first)));
  }
}

void add_product(std::span<float> sum, std::span<const float> left, const Matrix& right,
                 int64_t first_col, const Quirks& quirks) {
  if (sum.empty()) {
    return;
  }
  std::array<Term, kProductsPerStep> terms;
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
