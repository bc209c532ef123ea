#include "core/stored/requests.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"

namespace attncheck {
namespace {

void require_codes(const Case& given, const std::string& name, const StoredFormat& format) {
  const Tensor& tensor = given.inputs.at(name);
  const std::string type = stored_name_of(format.type);
  const auto is_no_code = [&](double x) { return !std::isnan(x) && format.nearest_code(x) != x; };
  const auto index = format.block > 0 ? std::optional(Shape()) : find_element(tensor, is_no_code);
  if (index &&
      (given.inputs.contains(descale_of(name)) || given.inputs.contains(block_scales_of(name)))) {
    refuse(
        "tensor '{0}' is ambiguous: it has scales, but holds {1} numbers that are not stored as "
        "{2}. Give what the kernel was given, or these values without the scales",
        name, name_of(tensor.dtype()), type);
  }
  const auto overflows = [&](double x) {
    if (format.block > 0 || !std::isfinite(x)) {
      return !std::isfinite(x) && !format.grid->has_nan;
    }
    const double code = format.grid->round(x);
    return code < format.grid->lowest || code > format.grid->largest;
  };
  if (const auto place = find_element(tensor, overflows)) {
    refuse("out of range: {}{} = {:g} overflows {}", name, to_string(*place), tensor.at(*place),
           type);
  }
}

// To the bit as ggml does it: in f32, with the reciprocal of a scale that is not yet rounded.
void round_ggml_block(const StoredFormat& format, std::span<double> block) {
  const auto extreme =
      static_cast<float>(std::ranges::max(block, {}, [](double x) { return std::abs(x); }));
  const float scale = format.type == DType::q8_0 ? std::abs(extreme) / 127 : extreme / -8;
  const float reciprocal = scale == 0 ? 0 : 1 / scale;
  for (double& value : block) {
    const float scaled = static_cast<float>(value) * reciprocal;
    value = format.nearest_code(format.type == DType::q8_0 ? std::round(scaled)
                                                           : std::trunc(scaled + 8.5F) - 8);
  }
}

// As a quantizer without a descale would.
void quantize(Case& given, const std::string& name, const StoredFormat& format) {
  const Tensor tensor = given.inputs.at(name);
  if (tensor.rank() == 0 || tensor.dim(-1) % format.unit() != 0) {
    refuse("tensor '{}': shape {} has no whole number of {} blocks of {} channels in a row", name,
           to_string(tensor.shape()), name_of(format.type), format.unit());
  }
  require_codes(given, name, format);
  std::vector<double> values = tensor.values();
  std::vector<double> scales;
  const int64_t channels = tensor.dim(-1);
  for (int64_t first = 0; first < std::ssize(values);) {
    const std::span block(&values[first], format.block > 0 ? format.block : channels);
    const double scale = format.block > 0 ? format.fitted_block_scale(block) : 1;
    if (format.block > 0 && !format.scales_apart) {
      round_ggml_block(format, block);
    } else {
      for (double& value : block) {
        value = scale == 0 ? 0 : format.nearest_code(value / scale);
      }
    }
    scales.push_back(scale);
    first += std::ssize(block);
  }
  Shape blocks = tensor.shape();
  blocks.back() = format.block > 0 ? format.blocks_in(channels) : std::min<int64_t>(channels, 1);
  const StoredRows rows = format.pack({Tensor::from_values(DType::f32, tensor.shape(), values),
                                       Tensor::from_values(DType::f32, blocks, scales)});
  given.inputs[name] = rows.bytes;
  if (rows.block_scales) {
    given.inputs[block_scales_of(name)] = *rows.block_scales;
  }
}

void store_as(Case& given, const std::string& name, DType type) {
  Tensor& tensor = given.inputs.at(name);
  const StoredFormat& format = stored_format(type);
  if (is_float(tensor.dtype()) && is_float(type)) {
    tensor = tensor.cast(type);
  } else if (is_float(tensor.dtype())) {
    quantize(given, name, format);
  } else if (is_integer(tensor.dtype()) && byte_size(tensor.dtype()) == 1 && !is_float(type)) {
    tensor = tensor.viewed_as(format.element());
  } else if (tensor.dtype() != type) {
    refuse("--dtype {}={}: the tensor is {} already", name, stored_name_of(type),
           name_of(tensor.dtype()));
  }
}

}  // namespace

TypeRequests TypeRequests::parse(const Names& items) {
  TypeRequests requests;
  const auto name_type = [&](const std::string& name, DType type) {
    if (const auto [earlier, is_new] = requests.by_name.emplace(name, type);
        earlier->second != type) {
      refuse("--dtype gives '{}' two types, {} and {}. A run takes one", name,
             stored_name_of(earlier->second), stored_name_of(type));
    }
  };
  for (const std::string& item : items) {
    const Names sides = split(item, '=');
    const DType type = parse_stored_type(sides.size() == 2 ? sides[1] : item);
    if (sides.size() == 2) {
      name_type(sides[0], type);
    } else if (is_float(type)) {
      requests.storages.push_back(type);
    } else {
      std::ranges::for_each(Names{"q", "k", "v"}, [&](const auto& name) { name_type(name, type); });
    }
  }
  return requests;
}

Names items_of(const TypesByName& types) {
  Names items;
  for (const auto& [name, type] : types) {
    items.push_back(name + "=" + stored_name_of(type));
  }
  return items;
}

bool has_types(const Variant& variant, const TypesByName& types) try {
  type_params(variant, types);
  return std::ranges::all_of(types, [&](const auto& request) {
    const TensorSchema* input = variant.find_input(request.first);
    return input != nullptr ? input->is_floating() : variant.find_output(request.first) != nullptr;
  });
} catch (const InputError&) {
  return false;
}

Params type_params(const Variant& variant, const TypesByName& types) {
  const Names storable = storable_inputs(variant);
  const Names bytewise = variant.inputs_that_are(TensorTrait::may_have_8_bits);
  Params params;
  for (const auto& [name, type] : types) {
    if (!is_quantized(type) || (contains(bytewise, name) && stored_format(type).block == 0)) {
      continue;
    }
    if (!contains(storable, name)) {
      const std::string others = !storable.empty()   ? "Quantized types are for " + join(storable)
                                 : !bytewise.empty() ? "Types of one byte are for " + join(bytewise)
                                                     : "It has no quantized tensors";
      refuse("--dtype {0}={1}: {2} cannot store '{0}' as {1}. {3}", name, stored_name_of(type),
             variant.name, others);
    }
    params = params.with_word(type_param_of(name), stored_name_of(type));
  }
  return params;
}

Params with_type_params(const Variant& variant, const TypesByName& types, Params params) {
  const Params named = type_params(variant, types);
  for (const std::string& param : named.conflicts(params)) {
    refuse("--dtype conflicts with {}={}", param, params.text(param));
  }
  params = params.merged(named);
  for (const TensorSchema& input : variant.inputs) {
    if (!input.replaced_by.empty() && params.is_set(input.replaced_by)) {
      params = params.without(type_param_of(input.name));
    }
  }
  return params;
}

Case with_quantized_types(Case given, const TypesByName& types) {
  const Variant& variant = find_variant(given.variant);
  given.params = with_type_params(variant, types, given.params);
  for (const TensorSchema& input : variant.inputs) {
    const auto asked = types.find(input.name);
    const bool is_asked = asked != types.end() && is_quantized(asked->second);
    const auto type = is_asked ? asked->second : type_named_for(input.name, given.params);
    if (type && given.inputs.contains(input.name)) {
      store_as(given, input.name, *type);
    }
    if (given.inputs.contains(input.name) && !input.replaced_by.empty() &&
        given.params.is_set(input.replaced_by)) {
      refuse("{}: with {} there is no tensor '{}'. Give one or the other", variant.name,
             input.replaced_by, input.name);
    }
  }
  return given;
}

std::optional<Case> take_unquantized(Case& given, const TypesByName& types) {
  const Variant& variant = find_variant(given.variant);
  TensorMap originals;
  for (const std::string& name : storable_inputs(variant)) {
    const auto asked = types.find(name);
    if (auto original = given.inputs.extract(name + "_unquantized")) {
      originals[name] = original.mapped();
    } else if (asked != types.end() && is_quantized(asked->second) && given.inputs.contains(name) &&
               is_float(given.inputs.at(name).dtype()) &&
               !given.inputs.contains(descale_of(name))) {
      originals[name] = given.inputs.at(name);
    }
  }
  if (originals.empty()) {
    return std::nullopt;
  }
  Case before = with_quantized_types(given, types);
  for (const auto& [name, original] : originals) {
    before.inputs[name] = original;
    before.inputs.erase(descale_of(name));
    before.inputs.erase(block_scales_of(name));
    before.params = before.params.without(type_param_of(name));
  }
  return before;
}

}  // namespace attncheck
