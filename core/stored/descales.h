// A descale in the shape that the parameter `descale` gives it, and the same with an entry for
// every row of its tensor, in which form it can be cut and paged along with that tensor.
#pragma once

#include "core/case.h"

namespace attncheck {

class DescaleShape {
 public:
  // `params` are as a case gives them.
  explicit DescaleShape(const Params& params);

  // Whether a paged cache keeps it in pages too.
  bool follows_rows() const { return kind_ == Kind::token || kind_ == Kind::block; }
  bool is_by_head() const { return kind_ == Kind::head; }
  // Along each axis of a tensor, how many indices share an entry. Only if it follows_rows().
  const Shape& block() const { return block_; }
  int64_t entries_in_row(int64_t channels) const { return (channels + block_[3] - 1) / block_[3]; }

  // For the tensor `name` of a case, whose shape in channels is `shape`. Refuses a wrong descale.
  Tensor by_rows(const TensorMap& inputs, const std::string& name, const Shape& shape) const;

  // The way back. An entry of 0 says nothing, and a group of only those gets `filler`. Throws
  // Unsupported if rows that have to share an entry differ.
  Tensor from_rows(const TensorMap& inputs, const std::string& name, const Tensor& rows,
                   double filler) const;

  // For each row of a tensor, the position of its first entry in the descale.
  Shape entries_of_rows(const TensorMap& inputs, const std::string& name, const Shape& shape) const;
  // `entries` is entries_in_row().
  Shape shape_for(const TensorMap& inputs, const Shape& shape, int64_t entries) const;

 private:
  enum class Kind { tensor, head, token, block };

  [[noreturn]] void refuse_shape(const TensorMap& inputs, const std::string& name,
                                 const Shape& shape) const;

  Kind kind_ = Kind::tensor;
  Shape block_ = {1, 1, 1, kMaxElements};
};

}  // namespace attncheck
