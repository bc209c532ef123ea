// Reads q, k or v as a kernel is given them: codes, block scales and a descale.
#pragma once

#include <array>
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
  // The elements at one index of a tensor's first three axes.
  struct Row {
    Row(const Tensor& tensor, int64_t outer, int64_t head, int64_t row);

    uint8_t byte_at(int64_t place) const { return static_cast<uint8_t>(first[place * step]); }

    std::byte* first;
    int64_t step;
  };

  void read_codes(const Row& row, double* values) const;
  void read_ggml_blocks(const Row& row, double* values) const;
  void apply_block_scales(const Row& scales, double* values) const;
  void apply_descale(int64_t sequence, const Shape& index, double* values) const;

  const Tensor& codes_;
  const Tensor* block_scales_;
  const Tensor* descale_;
  DType type_;
  int64_t channels_;
  int64_t heads_for_each_descale_;
  std::string descale_kind_;
  Shape descale_block_;
  std::array<float, 256> code_values_ = {};  // of codes of a byte, or of half of one
};

}  // namespace attncheck
