#include "core/stored/descales.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/implementation.h"
#include "core/stored/names.h"

namespace attncheck {
namespace {

// In the order of DescaleShape::Kind.
const Names kDescaleKinds = {"tensor", "head", "token", "block"};
const Names kDescaleAxes = {"one element", "[N,Hkv]", "one entry for each row",
                            "one entry for each block"};

int64_t sequences_in(const TensorMap& inputs, const Shape& shape) {
  const auto offsets = inputs.find("cu_seqlens");
  return offsets == inputs.end() ? shape[0] : std::max<int64_t>(offsets->second.size() - 1, 0);
}

// Of each token of a packed tensor. The schema checks the offsets later, so any are safe here.
Shape sequence_of_tokens(const TensorMap& inputs, const std::string& name, int64_t tokens) {
  const bool has_own = name != "q" && inputs.contains("cu_seqlens_k");
  const std::vector<double> starts = inputs.at(has_own ? "cu_seqlens_k" : "cu_seqlens").values();
  const int64_t last = std::min(std::ssize(starts), inputs.at("cu_seqlens").size()) - 2;
  Shape sequences(tokens);
  for (int64_t token = 0, n = 0; token < tokens; ++token) {
    while (n < last && static_cast<double>(token) >= starts[n + 1]) {
      ++n;
    }
    sequences[token] = n;
  }
  return sequences;
}

int64_t key_heads_in(const TensorMap& inputs) {
  const auto keys = inputs.find("k");
  if (keys == inputs.end() || keys->second.rank() != 4) {
    refuse("tensor 'k' is missing, or lacks its four axes");
  }
  return keys->second.dim(1);
}

}  // namespace

DescaleShape::DescaleShape(const Params& params) {
  if (params.is_set("descale")) {
    const auto kind = std::ranges::find(kDescaleKinds, params.text("descale"));
    if (kind == kDescaleKinds.end()) {
      refuse_unknown("value of the parameter 'descale'", params.text("descale"), kDescaleKinds);
    }
    kind_ = static_cast<Kind>(kind - kDescaleKinds.begin());
  }
  if (kind_ != Kind::block) {
    return;
  }
  const Params sizes = resolve_params(
      params.has("descale_block") ? Params().with_value_of("descale_block", params) : Params(),
      {{"descale_block", ParamSpec::Kind::sizes, ""}});
  block_ = sizes.integers("descale_block");
  if (block_.size() != 1 && block_.size() != 4) {
    refuse("parameter 'descale_block': expected a size for each of [B,H,L,D], found {}",
           to_string(block_));
  }
  block_.resize(4, block_[0]);
}

Shape DescaleShape::shape_for(const TensorMap& inputs, const Shape& shape, int64_t entries) const {
  if (kind_ == Kind::tensor) {
    return {1};
  }
  if (kind_ == Kind::head) {
    return {sequences_in(inputs, shape), key_heads_in(inputs)};
  }
  Shape blocks = shape;
  for (size_t axis = 0; axis < 3; ++axis) {
    blocks[axis] = (shape[axis] + block_[axis] - 1) / block_[axis];
  }
  blocks[3] = entries;
  return blocks;
}

Shape DescaleShape::entries_of_rows(const TensorMap& inputs, const std::string& name,
                                    const Shape& shape) const {
  Shape entries(shape[0] * shape[1] * shape[2]);
  if (kind_ == Kind::tensor || entries.empty()) {
    return entries;
  }
  const Shape own = shape_for(inputs, shape, entries_in_row(shape[3]));
  if (element_count(own) == 0) {
    refuse("tensor '{}' has rows, but the case has no sequence, head or channel", name);
  }
  const Shape strides = row_major_strides(own);
  const bool is_packed = kind_ == Kind::head && inputs.contains("cu_seqlens");
  const Shape sequences = is_packed ? sequence_of_tokens(inputs, name, shape[2]) : Shape();
  auto entry = entries.begin();
  for (int64_t b = 0; b < shape[0]; ++b) {
    for (int64_t h = 0; h < shape[1]; ++h) {
      for (int64_t token = 0; token < shape[2]; ++token) {
        *entry++ = kind_ == Kind::head
                       ? (is_packed ? sequences[token] : b) * own[1] + h * own[1] / shape[1]
                       : b / block_[0] * strides[0] + h / block_[1] * strides[1] +
                             token / block_[2] * strides[2];
      }
    }
  }
  return entries;
}

void DescaleShape::refuse_shape(const TensorMap& inputs, const std::string& name,
                                const Shape& shape) const {
  const Shape& found = inputs.at(descale_of(name)).shape();
  std::string advice;
  for (const char* other : {"tensor", "head", "token"}) {
    if (DescaleShape(Params().with_word("descale", other)).shape_for(inputs, shape, 1) == found) {
      advice = fmt::format(". That shape goes with --param descale={}", other);
      break;
    }
  }
  const auto kind = static_cast<size_t>(kind_);
  refuse("tensor '{}': with descale={}, expected {}, which is {}, found {}{}", descale_of(name),
         kDescaleKinds[kind], kDescaleAxes[kind],
         to_string(shape_for(inputs, shape, entries_in_row(shape[3]))), to_string(found), advice);
}

Tensor DescaleShape::by_rows(const TensorMap& inputs, const std::string& name,
                             const Shape& shape) const {
  const Tensor& given = inputs.at(descale_of(name));
  if (!is_float(given.dtype())) {
    refuse("tensor '{}': expected f32, found {}", descale_of(name), name_of(given.dtype()));
  }
  const int64_t width = entries_in_row(shape[3]);
  if (kind_ == Kind::tensor ? given.size() != 1
                            : given.shape() != shape_for(inputs, shape, width)) {
    refuse_shape(inputs, name, shape);
  }
  const Shape by_row = {shape[0], shape[1], shape[2], width};
  if (follows_rows() && given.shape() == by_row) {
    // A view, so that only the pages in use are ever read.
    return given;
  }
  const std::vector<float> values = given.values<float>();
  const Tensor rows = Tensor::zeros(DType::f32, by_row);
  auto* row = reinterpret_cast<float*>(rows.data());
  for (const int64_t entry : entries_of_rows(inputs, name, shape)) {
    row = std::copy_n(&values[entry], width, row);
  }
  return rows;
}

Tensor DescaleShape::from_rows(const TensorMap& inputs, const std::string& name, const Tensor& rows,
                               double filler) const {
  const int64_t width = rows.dim(3);
  const Shape shape = shape_for(inputs, rows.shape(), width);
  const Shape channels = {rows.dim(0), rows.dim(1), rows.dim(2), width * block_[3]};
  const std::vector<float> by_row = rows.values<float>();
  std::vector<double> values(element_count(shape));
  auto own = by_row.begin();
  for (const int64_t first : entries_of_rows(inputs, name, channels)) {
    for (int64_t entry = first; entry < first + width; ++entry, ++own) {
      const bool agrees = *own == values[entry] || (std::isnan(*own) && std::isnan(values[entry]));
      if (*own != 0 && values[entry] != 0 && !agrees) {
        throw Unsupported(fmt::format("its rows do not line up with '{}'", descale_of(name)));
      }
      values[entry] = *own != 0 ? *own : values[entry];
    }
  }
  std::ranges::replace(values, 0.0, filler);
  return Tensor::from_values(DType::f32, shape, values);
}

}  // namespace attncheck
