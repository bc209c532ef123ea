#include "core/layout.h"

#include "core/error.h"
#include "core/problem.h"

namespace attncheck {

Layout Layout::parse(const Names& items) {
  Layout layout;
  layout.items_ = items;
  for (const std::string& item : items) {
    const size_t equals = item.rfind('=');
    const std::string order = equals == std::string::npos ? item : item.substr(equals + 1);
    if (order != "bshd" && order != "bhsd") {
      refuse_unknown("layout", order, {"bhsd", "bshd"});
    }
    if (equals == std::string::npos) {
      layout.sequence_first_ = order == "bshd";
    } else {
      layout.sequence_first_by_name_[item.substr(0, equals)] = order == "bshd";
    }
  }
  return layout;
}

void Layout::require_known(const Names& tensors) const {
  for (const auto& [name, sequence_first] : sequence_first_by_name_) {
    if (!contains(tensors, name)) {
      refuse_unknown("tensor in --layout", name, tensors);
    }
  }
}

std::string_view Layout::ruling(std::string_view name) const {
  if (sequence_first_by_name_.contains(name)) {
    return name;
  }
  for (const std::string_view scales : {"_descale", "_block_scales", "_unquantized"}) {
    name.remove_suffix(name.ends_with(scales) ? scales.size() : 0);
  }
  return is_gradient(name) ? differentiated_by(name) : name == kGradOut ? "out" : name;
}

bool Layout::is_sequence_first(std::string_view name, const Variant& variant) const {
  name = ruling(name);
  const auto named = sequence_first_by_name_.find(name);
  return named != sequence_first_by_name_.end() ? named->second
                                                : sequence_first_ && variant.follows_layout(name);
}

Tensor Layout::convert(std::string_view name, const Tensor& tensor, const Variant& variant) const {
  const TensorSchema* input = variant.find_input(ruling(name));
  // Only a scale with entries along the tokens has the two axes.
  const TensorSchema* own = variant.find_input(name);
  const bool is_flat_scale = own != nullptr && own->role == TensorRole::scale && tensor.rank() != 4;
  if (!is_sequence_first(name, variant) || is_flat_scale) {
    return tensor;
  }
  name = ruling(name);
  if (tensor.rank() < 3) {
    refuse("tensor '{}': layout bshd needs batch, sequence and head axes, found shape {}", name,
           to_string(tensor.shape()));
  }
  if (tensor.rank() == 3 && input != nullptr && input->axes.size() == 4 &&
      variant.find_input("cu_seqlens") != nullptr) {
    refuse(
        "tensor '{}': layout bshd needs 4 axes, found shape {}. Packed sequences need a batch axis "
        "of 1 in front, and single queries a sequence axis of 1",
        name, to_string(tensor.shape()));
  }
  return tensor.swap_axes(1, 2);
}

}  // namespace attncheck
