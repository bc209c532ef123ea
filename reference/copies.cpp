#include "reference/copies.h"

#include <algorithm>
#include <cstring>

#include "core/element_runs.h"
#include "core/hash.h"
#include "core/memory.h"
#include "core/stored/names.h"

namespace attncheck::reference {
namespace {

// The originals come first. A hash picks the original of each copy, so that no period in a kernel's
// indices can match, and leans away from the original of its neighbour.
Shape draw_sources(int64_t originals, int64_t count, uint64_t seed) {
  Shape sources;
  for (int64_t i = 0; i < count; ++i) {
    const bool is_original = i < originals;
    const auto step = is_original ? 0 : static_cast<int64_t>(mix(seed, i) % (2 * originals - 1));
    sources.push_back(is_original ? i : (sources.back() + 1 + step) % originals);
  }
  return sources;
}

// Not so where blocks of channels share a scale, or where the values are some of the keys'
// channels.
bool has_free_channels(const Problem& problem) {
  const auto has_blocks = [](const TensorSpec& spec) {
    return spec.role == TensorRole::scale && (spec.row_width() > 1 || !spec.optional);
  };
  return !problem.given.is_set(kValueDim) && std::ranges::none_of(problem.input_specs, has_blocks);
}

}  // namespace

Copies::Copies(Problem originals, int64_t batch, int64_t key_heads, uint64_t seed)
    : originals_(std::move(originals)), key_heads_(originals_.input_spec("k").axes[1]) {
  sources_["B"] = draw_sources(originals_.dim("B"), batch, mix(seed, "B"));
  const Shape heads = draw_sources(originals_.dim(key_heads_), key_heads, mix(seed, "heads"));
  for (const Dimension& dim : originals_.variant->dims) {
    if (dim.counts_heads() && originals_.dims.contains(dim.name)) {
      const int64_t group = group_along(dim.name);
      for (int64_t head = 0; head < key_heads * group; ++head) {
        sources_[dim.name].push_back(heads[head / group] * group + head % group);
      }
    }
  }
  const bool can_rotate = has_free_channels(originals_);
  std::map<std::pair<int64_t, int64_t>, int64_t> copies_so_far;
  for (const int64_t item : sources_.at("B")) {
    for (const int64_t head : heads) {
      turns_.push_back(can_rotate ? copies_so_far[{item, head}]++ : 0);
    }
  }
}

int64_t Copies::group_along(const std::string& heads) const {
  return originals_.dims.at(heads) / originals_.dims.at(key_heads_);
}

const Shape* Copies::sources_along(const TensorSpec& spec, size_t axis) const {
  const auto found = sources_.find(spec.axes[axis]);
  const bool is_shared = spec.broadcasts && spec.shape[axis] == 1;
  return found == sources_.end() || is_shared ? nullptr : &found->second;
}

Shape Copies::whole_shape(const TensorSpec& spec) const {
  Shape shape = spec.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (const Shape* sources = sources_along(spec, axis)) {
      shape[axis] = std::ssize(*sources);
    }
  }
  return shape;
}

// A tensor with channels starts with the axes of the batch, or of packed sequences, and the heads.
int64_t Copies::turn_of(const TensorSpec& spec, const Shape& index) const {
  const int64_t item = spec.axes[0] == "B" ? index[0] : 0;
  const int64_t head = index[1] / group_along(spec.axes[1]);
  return turns_[item * std::ssize(sources_.at(key_heads_)) + head];
}

void Copies::for_each_run(const TensorSpec& spec,
                          const std::function<void(const Run&)>& visit) const {
  const Shape shape = whole_shape(spec);
  const Shape strides = row_major_strides(spec.shape);
  const size_t last = shape.size() - 1;
  const int64_t width = shape[last];
  std::vector<const Shape*> sources;
  for (size_t axis = 0; axis <= last; ++axis) {
    sources.push_back(sources_along(spec, axis));
  }
  const bool has_signs = spec.axes[last] == "Dv";
  const bool rotates = has_signs || spec.axes[last] == "D";
  const bool is_state = last > 0 && spec.axes[last - 1] == "D";
  const int64_t elements = element_count(shape);
  Shape index(shape.size());
  int64_t head_turn = 0;
  for (int64_t to = 0, rest_of_head = 0; to < elements;
       to += width, rest_of_head -= width, step_to_next_row(index, shape)) {
    if ((rotates || is_state) && rest_of_head <= 0) {
      head_turn = turn_of(spec, index);
      rest_of_head = elements / (shape[0] * shape[1]);
    }
    int64_t from = 0;
    for (size_t axis = 0; axis < last; ++axis) {
      int64_t source = sources[axis] != nullptr ? (*sources[axis])[index[axis]] : index[axis];
      if (is_state && axis == last - 1) {
        source = (source + head_turn) % shape[axis];
      }
      from += source * strides[axis];
    }
    if (sources[last] != nullptr) {
      for (int64_t i = 0; i < width; ++i) {
        visit({to + i, from + (*sources[last])[i], 1, false});
      }
      continue;
    }
    const int64_t turn = rotates ? head_turn % (2 * width) : 0;
    const int64_t shift = turn % width;
    visit({to, from + shift, width - shift, has_signs && turn >= width});
    visit({to + width - shift, from, shift, has_signs && turn < width});
  }
}

Tensor Copies::whole_tensor(const TensorSpec& spec, const Tensor& original) const {
  if (original.rank() == 0) {
    return original;
  }
  const Tensor source = original.contiguous();
  Tensor whole = uninitialized_tensor(source.dtype(), whole_shape(spec));
  const int64_t bytes = byte_size(source.dtype());
  for_each_run(spec, [&](const Run& run) {
    std::byte* target = whole.data() + run.to * bytes;
    std::memcpy(target, source.data() + run.from * bytes, run.count * bytes);
    // The sign is the top bit of a number's last byte.
    const int64_t end = run.negated ? run.count * bytes : 0;
    for (int64_t last = bytes - 1, step = bytes; last < end; last += step) {
      target[last] ^= std::byte{0x80};
    }
  });
  return whole;
}

Case Copies::whole_case() const {
  Case whole = originals_.to_case();
  for (const TensorSpec& spec : originals_.input_specs) {
    whole.inputs[spec.name] = whole_tensor(spec, originals_.input(spec.name));
  }
  return whole;
}

bool Copies::answers_are_copies() const {
  const auto copies_along = [&](const std::string& dim) {
    return std::ssize(sources_.at(dim)) > originals_.dim(dim);
  };
  const auto tells_copies_apart = [&](const std::string& dim) {
    return copies_along(dim) && originals_.mods.vary_along(dim);
  };
  if (tells_copies_apart("B") || tells_copies_apart(key_heads_)) {
    return false;
  }
  return std::ranges::all_of(originals_.output_specs, [&](const TensorSpec& spec) {
    bool by_item = false;
    bool by_head = false;
    for (size_t axis = 0; axis < spec.axes.size(); ++axis) {
      if (sources_along(spec, axis) != nullptr) {
        (spec.axes[axis] == "B" ? by_item : by_head) = true;
      }
    }
    return (by_item || !copies_along("B")) && (by_head || !copies_along(key_heads_));
  });
}

TensorMap Copies::whole_outputs(const TensorMap& outputs) const {
  TensorMap whole;
  for (const TensorSpec& spec : originals_.output_specs) {
    whole[spec.name] = whole_tensor(spec, outputs.at(spec.name));
  }
  return whole;
}

Allowance Copies::whole_allowance(const TensorSpec& spec, const Allowance& original) const {
  Allowance whole = original;
  const auto parts = {&Allowance::budget, &Allowance::sigma, &Allowance::magnitude};
  for (const auto part : parts) {
    (whole.*part).resize(element_count(whole_shape(spec)));
  }
  whole.other_branches.clear();
  for_each_run(spec, [&](const Run& run) {
    for (const auto part : parts) {
      std::copy_n((original.*part).begin() + run.from, run.count, (whole.*part).begin() + run.to);
    }
    const auto end = original.other_branches.lower_bound(run.from + run.count);
    for (auto it = original.other_branches.lower_bound(run.from); it != end; ++it) {
      const auto [value, budget] = it->second;
      whole.other_branches[run.to + it->first - run.from] = {run.negated ? -value : value, budget};
    }
  });
  // A copy rounds as its original does.
  const int64_t rows = std::ssize(original.budget) / std::max<int64_t>(1, spec.row_width());
  whole.independent_rows = std::min(original.independent_rows, static_cast<double>(rows));
  return whole;
}

Allowances Copies::whole_allowances(const Allowances& allowances) const {
  Allowances whole = allowances;
  for (const TensorSpec& spec : originals_.output_specs) {
    whole.outputs[spec.name] = whole_allowance(spec, allowances.outputs.at(spec.name));
  }
  return whole;
}

}  // namespace attncheck::reference
