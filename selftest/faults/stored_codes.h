// One input's codes, block scales and descale, as a kernel with some fault reads them.
#pragma once

#include <string>
#include <vector>

#include "core/problem.h"
#include "selftest/faults/stored.h"

namespace attncheck::faults {

// `outer` and `row` are a batch item and a token, or a page and a slot.
struct StoredRow {
  int64_t sequence;
  int64_t outer;
  int64_t head;
  int64_t row;
  int64_t logical_page = 0;
};

class StoredCodes {
 public:
  StoredCodes(const Problem& problem, const std::string& name, Misread misread);

  int64_t channels() const { return channels_; }
  void read(const StoredRow& at, float* values) const;

 private:
  bool has(Misread misread) const { return misread_ == misread; }
  float fp8(DType type, uint8_t byte) const;
  float ggml_element(const uint8_t* row, int64_t channel) const;
  float fp4_element(const uint8_t* row, const uint8_t* scales, int64_t channel) const;
  float element(int64_t row, int64_t channel) const;
  int64_t descale_entry(const StoredRow& at, int64_t channel) const;
  float descale(const StoredRow& at, int64_t channel) const;

  const Problem& problem_;
  std::string name_;
  Misread misread_;
  DType type_;
  int64_t channels_;
  int64_t key_heads_;
  Tensor codes_;
  Tensor block_scales_;
  std::vector<float> descales_;
  Shape descale_shape_;
  std::string descale_kind_;
  Shape descale_block_;
};

}  // namespace attncheck::faults
