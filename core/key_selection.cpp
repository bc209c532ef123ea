#include "core/key_selection.h"

#include <algorithm>

#include "core/error.h"
#include "core/presentations/page_pools.h"

namespace attncheck {

ParamSpec block_size_param() {
  return {.name = "block_size",
          .kind = ParamSpec::Kind::tile,
          .default_value = "null",
          .on_request = true,
          .goes_with = "block_mask"};
}

BlockShape block_shape_in(const Params& params) {
  if (!params.is_set("block_size")) {
    refuse(
        "tensor 'block_mask' needs the parameter 'block_size', such as 128, or [128,64] for 128 "
        "queries and 64 keys");
  }
  const Params own =
      resolve_params(Params().with_value_of("block_size", params), {block_size_param()});
  if (own.text("block_size").starts_with('[')) {
    const std::vector<int64_t> sizes = own.integers("block_size");
    return {sizes[0], sizes[1]};
  }
  return {own.integer("block_size"), own.integer("block_size")};
}

Shape key_counts_by_query(const TensorMap& plain) {
  const Shape lengths = key_counts(plain);
  const auto packing = plain.find("cu_seqlens");
  const std::vector<double> starts =
      packing == plain.end() ? std::vector<double>() : packing->second.values();
  Shape counts;
  for (size_t n = 0; n < lengths.size(); ++n) {
    const int64_t queries =
        starts.empty() ? plain.at("q").dim(2) : static_cast<int64_t>(starts[n + 1] - starts[n]);
    counts.insert(counts.end(), std::max<int64_t>(queries, 0), lengths[n]);
  }
  return counts;
}

Tensor lists_within(const Tensor& indices, Range keys) {
  std::vector<double> entries = indices.values();
  for (double& entry : entries) {
    const auto key = static_cast<int64_t>(entry);
    if (key >= 0) {
      entry = key >= keys.begin && key < keys.end ? static_cast<double>(key - keys.begin) : -1;
    }
  }
  return Tensor::from_values(indices.dtype(), indices.shape(), entries);
}

Tensor blocks_within(const Tensor& block_mask, BlockShape block, int64_t queries, int64_t keys) {
  Tensor needed = block_mask;
  for (const auto& [axis, count] :
       {std::pair(-2, block.rows_for(queries)), std::pair(-1, block.columns_for(keys))}) {
    if (needed.rank() >= -axis && needed.dim(axis) > std::max<int64_t>(count, 1)) {
      needed = needed.slice(axis, 0, count);
    }
  }
  return needed;
}

void fit_selection(Case& shortened) {
  TensorMap& inputs = shortened.inputs;
  if (inputs.contains("block_mask")) {
    inputs["block_mask"] = blocks_within(inputs.at("block_mask"), block_shape_in(shortened.params),
                                         inputs.at("q").dim(2), inputs.at("k").dim(2));
  }
  if (inputs.contains("indices")) {
    const Tensor& indices = inputs.at("indices");
    const Shape counts = key_counts_by_query(inputs);
    const auto width = static_cast<size_t>(indices.dim(-1));
    std::vector<double> entries = indices.values();
    for (size_t i = 0; i < std::min(entries.size(), counts.size() * width); ++i) {
      entries[i] = entries[i] < static_cast<double>(counts[i / width]) ? entries[i] : -1;
    }
    inputs["indices"] = Tensor::from_values(indices.dtype(), indices.shape(), entries);
  }
}

}  // namespace attncheck
