// Reads q, k or v as a kernel is given them: codes, block scales and a descale.
#pragma once

#include <string>

#include "core/problem.h"

namespace attncheck {

class StoredRowReader {
 public:
  StoredRowReader(const Problem& stored, const std::string& name);

  int64_t channels() const { return channels_; }

  // `outer` and `row` are a batch item and a token, or a page and a slot.
  void read(int64_t sequence, int64_t outer, int64_t head, int64_t row, double* values) const;

 private:
  void read_codes(const Tensor& row, double* values) const;
  void apply_block_scales(const Tensor& scales, double* values) const;
  void apply_descale(int64_t sequence, const Shape& index, double* values) const;

  const Tensor& codes_;
  const Tensor* block_scales_;
  const Tensor* descale_;
  DType type_;
  int64_t channels_;
  int64_t heads_for_each_descale_;
  std::string descale_kind_;
  Shape descale_block_;
};

}  // namespace attncheck
