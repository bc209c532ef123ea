// Why a key is not selected, and the ways in which kernels misread a selection.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/key_selection.h"
#include "properties/variants/packing.h"
#include "properties/variants/softmax_specialties.h"

namespace attncheck::suites {
namespace {

bool is_listed(const Tensor& indices, const Shape& row, int64_t key) {
  const Shape& strides = indices.strides();
  const int32_t* list =
      reinterpret_cast<const int32_t*>(indices.data()) + row[0] * strides[0] + row[2] * strides[1];
  for (int64_t entry = 0; entry < indices.dim(2); ++entry) {
    if (list[entry * strides[2]] == key) {
      return true;
    }
  }
  return false;
}

Case with_input(const Problem& problem, const std::string& name, const Tensor& tensor) {
  Case changed = problem.to_case();
  changed.inputs[name] = tensor;
  return changed;
}

// As if every index along the axis were 0.
Tensor first_along(const Tensor& tensor, int axis) {
  return tensor.slice(axis, 0, 1).broadcast_to(tensor.shape());
}

Case with_each_list(const Problem& problem, const std::function<void(std::span<double>)>& change) {
  const Tensor& indices = problem.input("indices");
  std::vector<double> entries = indices.values();
  for (int64_t first = 0; first < std::ssize(entries); first += indices.dim(2)) {
    change(std::span(entries).subspan(first, indices.dim(2)));
  }
  return with_input(problem, "indices", Tensor::from_values(DType::i32, indices.shape(), entries));
}

// A list cannot hold a key twice, so a bias of ln(count) stands for the lists.
Case with_negatives_read(const Problem& problem, bool from_the_end) {
  const int64_t keys = problem.dim("Lk");
  const std::vector<double> entries = problem.input("indices").values();
  std::vector<double> counts(problem.dim("B") * problem.dim("Lq") * keys);
  for (int64_t i = 0; i < std::ssize(entries); ++i) {
    const auto entry = static_cast<int64_t>(entries[i]);
    const int64_t key = entry >= 0 ? entry : from_the_end ? (entry % keys + keys) % keys : 0;
    ++counts[i / problem.dim("K") * keys + key];
  }
  std::ranges::transform(counts, counts.begin(), [](double count) { return std::log(count); });
  Case reading = without_inputs(problem, {"indices"});
  reading.inputs["bias"] =
      Tensor::from_values(DType::f64, {problem.dim("B"), 1, problem.dim("Lq"), keys}, counts);
  return reading;
}

void add_list_readings(const Problem& problem, Conventions& found) {
  const Tensor& indices = problem.input("indices");
  const int64_t width = problem.dim("K");
  const int64_t pairs = problem.dim("B") * problem.dim("Lq") * problem.dim("Lk");
  if (pairs > 0 && pairs * byte_size(DType::f64) <= kMostCopiedBytes &&
      problem.find("bias") == nullptr && problem.find("cu_seqlens") == nullptr) {
    found.push_back({"a negative index read as key 0", with_negatives_read(problem, false)});
    found.push_back({"a negative index counted from the last key, as Python counts it",
                     with_negatives_read(problem, true)});
  }
  // About a dozen copies follow.
  if (indices.size() == 0 || indices.byte_count() > kMostCopiedBytes / 16) {
    return;
  }
  found.push_back({"lists that end at their first negative entry",
                   with_each_list(problem, [](std::span<double> list) {
                     const auto end = std::ranges::find_if(list, [](double x) { return x < 0; });
                     std::fill(end, list.end(), -1);
                   })});
  found.push_back({"lists without key 0, as after a test for index > 0",
                   with_each_list(problem, [](std::span<double> list) {
                     std::ranges::replace(list, 0.0, -1.0);
                   })});
  std::set<int64_t> kept = {width - 1};
  for (int64_t tile = 16; tile < width; tile *= 2) {
    kept.insert({tile, width / tile * tile});
  }
  kept.erase(width);
  for (const int64_t count : kept) {
    found.push_back({fmt::format("only the first {} of each list's {} entries", count, width),
                     with_each_list(problem, [=](std::span<double> list) {
                       std::ranges::fill(list.subspan(count), -1);
                     })});
  }
  for (const auto& [axis, whose] : {std::pair(0, "batch item's lists"), {1, "query's list"}}) {
    if (indices.dim(axis) > 1) {
      Case reading = with_input(problem, "indices", first_along(indices, axis));
      fit_selection(reading);
      found.push_back({fmt::format("the first {} used for all", whose), reading});
    }
  }
}

void add_block_readings(const Problem& problem, Conventions& found) {
  const Tensor& blocks = problem.input("block_mask");
  const TensorSpec& spec = problem.input_spec("block_mask");
  for (const auto& [dim, whose] :
       {std::pair("B", "batch item"), {"N", "sequence"}, {"Hq", "head"}, {"Mq", "row"}}) {
    if (const auto axis = spec.axis_of(dim); axis && blocks.dim(*axis) > 1) {
      found.push_back({fmt::format("the first {} of block_mask used for all", whose),
                       with_input(problem, "block_mask", first_along(blocks, *axis))});
    }
  }
  if (blocks.rank() >= 2 && blocks.dim(-1) == blocks.dim(-2)) {
    found.push_back(
        {"block_mask transposed", with_input(problem, "block_mask", blocks.swap_axes(-1, -2))});
  }
  std::vector<double> flags = blocks.values();
  std::ranges::transform(flags, flags.begin(), [](double flag) { return 1 - flag; });
  found.push_back({"block_mask inverted, so that true hides",
                   with_input(problem, "block_mask",
                              Tensor::from_values(DType::boolean, blocks.shape(), flags))});
  const BlockShape block = block_shape_in(problem.params);
  for (const auto& [axis, side, size] :
       {std::tuple(-2, "Lq", block.queries), {-1, "Lk", block.keys}}) {
    const int64_t whole = problem.dim(side) / size;
    if (blocks.rank() >= -axis && blocks.dim(axis) == whole + 1) {
      const Tensor without_last = blocks.clone();
      without_last.slice(axis, whole, whole + 1).fill(0);
      found.push_back({fmt::format("the last, partial block of {} left out", side),
                       with_input(problem, "block_mask", without_last)});
    }
  }
}

void add_chunk_readings(const Problem& problem, int64_t chunk, Conventions& found) {
  const std::string align = "align=" + problem.params.word("align");
  const auto add = [&](const std::string& description, const Names& assignments) {
    Names all = assignments;
    all.push_back(align);
    found.push_back({description, with_params(problem, all)});
  };
  add("no attention_chunk: it ignores the chunks", {"attention_chunk=null"});
  add("chunks one key longer", {fmt::format("attention_chunk={}", chunk + 1)});
  add("chunks one key shorter", {fmt::format("attention_chunk={}", chunk - 1)});
  add("a sliding window of attention_chunk keys, in place of chunks",
      {"attention_chunk=null", fmt::format("window_left={}", chunk - 1)});
}

}  // namespace

int64_t sequence_of_row(const Problem& problem, const Shape& row) {
  const Tensor* offsets = problem.find("cu_seqlens");
  if (offsets == nullptr) {
    return row[0];
  }
  const std::vector<double> starts = offsets->values();
  return std::ranges::upper_bound(starts, static_cast<double>(row[2])) - starts.begin() - 1;
}

std::optional<std::string> unselected_by(const Problem& problem, const Shape& row, int64_t key) {
  const Tensor* indices = problem.find("indices");
  const Tensor* blocks = problem.find("block_mask");
  if (indices == nullptr && blocks == nullptr) {
    return std::nullopt;
  }
  const OwnSequence own = own_sequence(problem, row[2]).value_or(OwnSequence());
  if (indices != nullptr && !is_listed(*indices, row, key - own.keys.begin)) {
    return "its list in indices";
  }
  if (blocks == nullptr) {
    return std::nullopt;
  }
  const BlockShape block = block_shape_in(problem.params);
  const Shape place = {sequence_of_row(problem, row), row[1],
                       (row[2] - own.queries.begin) / block.queries,
                       (key - own.keys.begin) / block.keys};
  Shape entry(place.end() - blocks->rank(), place.end());
  for (int axis = 0; axis < blocks->rank(); ++axis) {
    entry[axis] = blocks->dim(axis) == 1 ? 0 : entry[axis];
  }
  return blocks->at(entry) == 0 ? std::optional("block_mask" + to_string(entry)) : std::nullopt;
}

double slope_of(const Problem& problem, const Shape& row) {
  const Tensor* slopes = problem.find("alibi_slopes");
  if (slopes == nullptr || slopes->rank() == 1) {
    return slopes == nullptr ? 0 : slopes->at({row[1]});
  }
  return slopes->at({slopes->dim(0) == 1 ? 0 : sequence_of_row(problem, row), row[1]});
}

void add_specialty_readings(const Problem& problem, Conventions& found) {
  if (problem.find("indices") != nullptr) {
    add_list_readings(problem, found);
  }
  if (problem.find("block_mask") != nullptr) {
    add_block_readings(problem, found);
  }
  if (const auto chunk = problem.params.optional_integer("attention_chunk")) {
    add_chunk_readings(problem, *chunk, found);
  }
  const Tensor* slopes = problem.find("alibi_slopes");
  if (slopes != nullptr && slopes->rank() == 2 && slopes->dim(0) > 1) {
    found.push_back({"the first row of alibi_slopes used for every sequence",
                     with_input(problem, "alibi_slopes", first_along(*slopes, 0))});
  }
  if (problem.find("sinks") != nullptr) {
    const bool includes = problem.params.flag("lse_sinks");
    found.push_back({includes ? "lse_sinks=false: its lse leaves the sink out"
                              : "lse_sinks=true: its lse includes the sink",
                     with_params(problem, {includes ? "lse_sinks=false" : "lse_sinks=true"})});
  }
}

}  // namespace attncheck::suites
