#include "core/stored/stored.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <span>

#include "core/contract.h"
#include "core/element_runs.h"
#include "core/error.h"
#include "core/implementation.h"
#include "core/memory.h"
#include "core/stored/code_rows.h"
#include "core/stored/descales.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

double* doubles_of(const Tensor& tensor) {
  return reinterpret_cast<double*>(tensor.data());
}

// No stored tensor is f64.
bool is_decoded(const TensorMap& inputs, const std::string& name) {
  return inputs.contains(name) && inputs.at(name).dtype() == DType::f64;
}

// The scales of one tensor in the plain form.
class RowScales {
 public:
  RowScales(const TensorMap& inputs, const Params& params, const std::string& name)
      : shape_(inputs.at(name).shape()) {
    add(inputs, descale_of(name), DescaleShape(params).block()[3]);
    add(inputs, block_scales_of(name), stored_format(*type_named_for(name, params)).block);
  }

  // visit(the position of a row, what a code of 1 is worth in each of its channels), in row-major
  // order. The product of two scales and a code has at most 48 bits, and so is exact.
  template <class Visit>
  void for_each_row(Visit visit) const {
    const int64_t channels = shape_[3];
    std::vector<double> worth(channels);
    for (int64_t row = 0; row < shape_[0] * shape_[1] * shape_[2]; ++row) {
      vectorized([&] {
        std::ranges::fill(worth, 1);
        for (const Factor& factor : factors_) {
          factor.apply(row, worth);
        }
      });
      visit(row * channels, std::span<const double>(worth));
    }
  }

 private:
  struct Factor {
    std::vector<float> entries;
    int64_t in_row;
    int64_t channels_each;

    void apply(int64_t row, std::vector<double>& worth) const {
      for (int64_t entry = 0; entry < in_row; ++entry) {
        const int64_t end = std::min((entry + 1) * channels_each, std::ssize(worth));
        const double scale = entries[row * in_row + entry];
        for (int64_t channel = entry * channels_each; channel < end; ++channel) {
          worth[channel] *= scale;
        }
      }
    }
  };

  void add(const TensorMap& inputs, const std::string& name, int64_t channels_each) {
    const auto found = inputs.find(name);
    if (found == inputs.end()) {
      return;
    }
    if (shape_.size() != 4 || channels_each == 0) {
      refuse("tensor '{}' does not go with its tensor's shape and type", name);
    }
    const Shape wanted = {shape_[0], shape_[1], shape_[2],
                          (shape_[3] + channels_each - 1) / channels_each};
    if (found->second.shape() != wanted) {
      refuse("tensor '{}': expected shape {}, found {}", name, to_string(wanted),
             to_string(found->second.shape()));
    }
    factors_.push_back({found->second.values<float>(), wanted[3], channels_each});
  }

  Shape shape_;
  std::vector<Factor> factors_;
};

// The codes that are nearest to one row of values at a time.
class RowCodes {
 public:
  // `values` are f64.
  RowCodes(const StoredFormat& format, const Tensor& values)
      : format_(format), values_(values.contiguous()), codes_(values.dim(3)) {}

  // Goes to the row at that position. Returns whether its codes stand for just its values.
  bool read(int64_t first, std::span<const double> worth) {
    const double* values = doubles_of(values_) + first;
    vectorized([&] {
      std::transform(values, values + worth.size(), worth.begin(), codes_.begin(), std::divides());
    });
    if (format_.grid != nullptr) {
      move_to_nearest_codes(*format_.grid, codes_);
    } else {
      round_to_wide_codes();
    }
    return vectorized([&] { return finish(values, worth); });
  }

  const std::vector<double>& codes() const { return codes_; }
  double value_at(int64_t position) const { return doubles_of(values_)[position]; }

 private:
  // As StoredFormat::nearest_code does, for a type of 16 bits or more.
  void round_to_wide_codes() {
    for (double& code : codes_) {
      code = std::isfinite(code) ? std::clamp(code, -largest_, largest_) : code;
    }
    rounded_.resize(codes_.size());
    const ElementRun run{format_.type, reinterpret_cast<std::byte*>(rounded_.data()),
                         std::ssize(codes_)};
    write_run(run, codes_.data());
    read_run(run, codes_.data());
  }

  bool finish(const double* values, std::span<const double> worth) {
    double* codes = codes_.data();
    int64_t moved = 0;
    for (size_t c = 0; c < worth.size(); ++c) {
      const double size = std::abs(worth[c]);
      const double nearest = codes[c];
      const double if_finite = size < INFINITY ? nearest : 0;
      codes[c] = size == 0 ? 0 : if_finite;
      moved += codes[c] * worth[c] != values[c] ? 1 : 0;
    }
    return moved == 0;
  }

  const StoredFormat& format_;
  double largest_ =
      format_.grid != nullptr ? format_.grid->largest : format_of(format_.type).largest;
  Tensor values_;
  std::vector<double> codes_;
  std::vector<uint32_t> rounded_;
};

// Servers keep 8-bit types in tensors of bytes.
void require_element(TensorMap& inputs, const std::string& name, DType wanted,
                     const std::string& type) {
  Tensor& tensor = inputs.at(name);
  if (tensor.dtype() == DType::u8 && byte_size(wanted) == 1) {
    tensor = tensor.viewed_as(wanted);
  }
  if (tensor.dtype() != wanted) {
    refuse("tensor '{}': expected {} for the type {}, found {}", name, name_of(wanted), type,
           name_of(tensor.dtype()));
  }
}

void name_type(Case& given, const std::string& name) {
  const DType found = given.inputs.at(name).dtype();
  const bool has_descale = given.inputs.contains(descale_of(name));
  if (given.params.is_set(type_param_of(name))) {
    return;
  }
  if (found == DType::u8) {
    refuse("tensor '{0}' holds bytes. Say what they are, as with --dtype {0}=e4m3 or {0}=q8_0",
           name);
  }
  if (is_quantized(found) || (has_descale && is_float(found) && found != DType::f64)) {
    given.params = given.params.with_word(type_param_of(name), stored_name_of(found));
  } else if (has_descale && found == DType::f64) {
    refuse("tensor '{}' is f64, which takes no '{}'", name, descale_of(name));
  }
}

Shape shape_in_channels(const Tensor& stored, const std::string& name, const StoredFormat& format) {
  if (stored.rank() != 4) {
    refuse("tensor '{}': expected 4 axes, found shape {}", name, to_string(stored.shape()));
  }
  const auto channels = format.channels_in(stored.dim(3));
  if (!channels) {
    refuse(
        "tensor '{}': a row of {} bytes is no whole number of {} blocks, which hold {} channels in "
        "{} bytes",
        name, stored.dim(3), name_of(format.type), format.block, format.block_bytes);
  }
  return {stored.dim(0), stored.dim(1), stored.dim(2), *channels};
}

void check_block_scales(TensorMap& inputs, const std::string& name, const StoredFormat& format,
                        Shape shape) {
  const std::string scales = block_scales_of(name);
  if (!inputs.contains(scales) && format.scales_apart) {
    refuse("tensor '{}' is missing. {} has a scale for each {} channels", scales,
           name_of(format.type), format.block);
  }
  if (!inputs.contains(scales)) {
    return;
  }
  if (!format.scales_apart) {
    refuse("tensor '{}' goes only with mxfp4 and nvfp4, and '{}' is {}", scales, name,
           stored_name_of(format.type));
  }
  require_element(inputs, scales, *format.scales_apart, name_of(format.type));
  shape[3] = format.blocks_in(shape[3]);
  if (inputs.at(scales).shape() != shape) {
    refuse("tensor '{}': expected one scale for each {} channels, which is {}, found {}", scales,
           format.block, to_string(shape), to_string(inputs.at(scales).shape()));
  }
}

void decode_input(Case& rows, const std::string& name, const StoredFormat& format) {
  TensorMap& inputs = rows.inputs;
  const auto scales = inputs.find(block_scales_of(name));
  const Codes codes = format.unpack(
      {inputs.at(name), scales != inputs.end() ? std::optional(scales->second) : std::nullopt});
  if (format.block > 0) {
    inputs[block_scales_of(name)] = codes.block_scales;
  }
  if (inputs.contains(descale_of(name))) {
    const DescaleShape descale(rows.params);
    Tensor& own = inputs.at(descale_of(name));
    own = descale.follows_rows() ? own : descale.by_rows(inputs, name, codes.codes.shape());
    own = own.cast(DType::f32);
  }
  inputs[name] = codes.codes.cast(DType::f64);
  double* values = doubles_of(inputs.at(name));
  RowScales(inputs, rows.params, name)
      .for_each_row([&](int64_t first, std::span<const double> worth) {
        std::transform(worth.begin(), worth.end(), values + first, values + first,
                       std::multiplies());
      });
}

// A tensor that stays as it was is still the same view, by which a page table is kept.
void replace_if_changed(Tensor& tensor, const Tensor& changed) {
  tensor = same_bits(tensor, changed) ? tensor : changed;
}

void move_onto_grid(TensorMap& inputs, const Params& params, const std::string& name) {
  const StoredFormat& format = stored_format(*type_named_for(name, params));
  Tensor& tensor = inputs.at(name);
  if (tensor.rank() != 4 || tensor.dim(3) % format.unit() != 0) {
    refuse("tensor '{}': shape {} has no whole number of {} blocks of {} channels in a row", name,
           to_string(tensor.shape()), name_of(format.type), format.unit());
  }
  if (const auto scales = inputs.find(block_scales_of(name)); scales != inputs.end()) {
    std::vector<double> values = scales->second.values();
    for (double& value : values) {
      value = value == 0 ? value : format.nearest_block_scale(value);
    }
    replace_if_changed(scales->second,
                       Tensor::from_values(DType::f32, scales->second.shape(), values));
  } else if (format.block > 0) {
    refuse("tensor '{}': expected the bytes of {} blocks, found f64", name, name_of(format.type));
  }
  RowCodes row(format, tensor);
  std::optional<Tensor> moved;
  RowScales(inputs, params, name).for_each_row([&](int64_t first, std::span<const double> worth) {
    if (row.read(first, worth)) {
      return;
    }
    if (!moved) {
      moved = tensor.clone();
    }
    double* values = doubles_of(*moved) + first;
    for (size_t c = 0; c < worth.size(); ++c) {
      const double value = row.codes()[c] * worth[c];
      values[c] =
          value == values[c] || (std::isnan(value) && std::isnan(values[c])) ? values[c] : value;
    }
  });
  if (moved) {
    replace_if_changed(tensor, *moved);
  }
}

void take_values_from_keys(TensorMap& inputs, const Params& params) {
  const auto keys = inputs.find("k");
  if (!params.is_set(kValueDim) || keys == inputs.end() || keys->second.rank() != 4) {
    return;
  }
  const int64_t width = resolve_params(Params().with_value_of(kValueDim, params),
                                       {{kValueDim, ParamSpec::Kind::positive_count, ""}})
                            .integer(kValueDim);
  if (width > keys->second.dim(3)) {
    refuse("parameter 'value_dim': expected at most the D={} channels of 'k', found {}",
           keys->second.dim(3), width);
  }
  inputs["v"] = keys->second.slice(3, 0, width);
}

void encode_input(const Problem& plain, const std::string& name, TensorMap& stored) {
  const StoredFormat& format = stored_format(plain.stored_type(name));
  RowCodes row(format, plain.input(name).cast(DType::f64));
  // Where the codes are the stored elements, pack() has nothing left to do.
  const DType type = format.block == 0 ? format.type : DType::f32;
  Codes rows{uninitialized_tensor(type, plain.input(name).shape())};
  const ElementRun all{type, rows.codes.data(), rows.codes.size()};
  const auto encode_row = [&](int64_t first, std::span<const double> worth) {
    const bool is_exact = row.read(first, worth);
    for (int64_t c = 0; !is_exact && c < std::ssize(worth); ++c) {
      const double held = row.codes()[c] * worth[c];
      const double value = row.value_at(first + c);
      if (held != value && (std::isfinite(held) || std::isfinite(value))) {
        throw Unsupported(fmt::format("{} cannot hold the {:g} in '{}'",
                                      stored_name_of(format.type), value, name));
      }
    }
    write_run(all.part(first, std::ssize(worth)), row.codes().data());
  };
  RowScales(plain.inputs, plain.given, name).for_each_row(encode_row);
  const Tensor* scales = plain.find(block_scales_of(name));
  rows.block_scales = scales != nullptr ? *scales : Tensor();
  const StoredRows packed = format.pack(rows);
  stored[name] = packed.bytes;
  stored.erase(block_scales_of(name));
  if (packed.block_scales) {
    stored[block_scales_of(name)] = *packed.block_scales;
  }
}

// Only the axes that still have their dimension's size keep its name.
void restate(TensorSpec& spec, const Tensor& tensor, Problem& stored) {
  spec.axes.resize(tensor.rank());
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.rank() != std::ssize(spec.shape) || tensor.dim(axis) != spec.shape[axis]) {
      spec.axes[axis] = fmt::format("axis {} of {}", axis, spec.name);
      stored.dims[spec.axes[axis]] = tensor.dim(axis);
    }
  }
  spec.shape = tensor.shape();
  spec.dtype = tensor.dtype();
}

}  // namespace

bool has_stored_form(const Problem& problem) {
  const auto is_named = [&](const std::string& name) {
    return problem.given.is_set(type_param_of(name));
  };
  return problem.given.is_set(kValueDim) ||
         std::ranges::any_of(storable_inputs(*problem.variant), is_named);
}

Case spread_descales(const Variant& variant, Case given) {
  for (const std::string& name : storable_inputs(variant)) {
    if (given.inputs.contains(name)) {
      name_type(given, name);
    }
    const auto type = type_named_for(name, given.params);
    const bool is_stored = type && given.inputs.contains(name) && !is_decoded(given.inputs, name);
    if (!is_stored) {
      continue;
    }
    const StoredFormat& format = stored_format(*type);
    require_element(given.inputs, name, format.element(), stored_name_of(*type));
    const Shape shape = shape_in_channels(given.inputs.at(name), name, format);
    check_block_scales(given.inputs, name, format, shape);
    if (given.inputs.contains(descale_of(name)) && DescaleShape(given.params).follows_rows()) {
      given.inputs[descale_of(name)] =
          DescaleShape(given.params).by_rows(given.inputs, name, shape);
    }
  }
  return given;
}

Case decode(const Variant& variant, Case rows) {
  for (const std::string& name : storable_inputs(variant)) {
    const auto type = type_named_for(name, rows.params);
    if (!type || !rows.inputs.contains(name) || (name == "v" && rows.params.is_set(kValueDim))) {
      continue;
    }
    if (is_decoded(rows.inputs, name)) {
      move_onto_grid(rows.inputs, rows.params, name);
    } else {
      decode_input(rows, name, stored_format(*type));
    }
  }
  if (variant.has_param(kValueDim)) {
    take_values_from_keys(rows.inputs, rows.params);
  }
  return rows;
}

Problem on_grid(Problem problem) {
  if (has_stored_form(problem)) {
    problem.inputs = decode(*problem.variant, problem.to_case()).inputs;
  }
  return problem;
}

TensorMap encode(const Problem& plain) {
  TensorMap stored = plain.inputs;
  if (plain.given.is_set(kValueDim)) {
    if (!same_bits(plain.input("v"), plain.input("k").slice(3, 0, plain.dim("Dv")))) {
      throw Unsupported("its values are no longer a part of its keys");
    }
    stored.erase("v");
  }
  for (const std::string& name : storable_inputs(*plain.variant)) {
    if (stored.contains(name) && plain.given.is_set(type_param_of(name))) {
      encode_input(plain, name, stored);
    }
  }
  return stored;
}

void finish_descales(const Problem& plain, TensorMap& stored,
                     const std::map<std::string, double>& fillers) {
  for (const std::string& name : storable_inputs(*plain.variant)) {
    if (const auto rows = stored.find(descale_of(name)); rows != stored.end()) {
      const double filler = fillers.contains(name) ? fillers.at(name) : 1;
      rows->second = DescaleShape(plain.given).from_rows(plain.inputs, name, rows->second, filler);
    }
  }
}

Problem with_stored_inputs(Problem plain, const TensorMap& stored) {
  for (const std::string& input : storable_inputs(*plain.variant)) {
    for (const std::string& name : {input, descale_of(input), block_scales_of(input)}) {
      const auto spec = std::ranges::find(plain.input_specs, name, &TensorSpec::name);
      if (spec == plain.input_specs.end()) {
        continue;
      }
      if (stored.contains(name)) {
        restate(*spec, plain.inputs[name] = stored.at(name), plain);
      } else {
        plain.input_specs.erase(spec);
        plain.inputs.erase(name);
        plain.absent.push_back(name);
      }
    }
  }
  plain.is_stored = true;
  return plain;
}

Problem as_stored(const Problem& problem) {
  if (problem.is_stored || !has_stored_form(problem)) {
    return problem;
  }
  TensorMap stored = encode(problem);
  finish_descales(problem, stored);
  return with_stored_inputs(problem, stored);
}

Tensor exact_units(const Problem& plain, const std::string& name) {
  const StoredFormat& format = stored_format(plain.stored_type(name));
  RowCodes row(format, plain.input(name).cast(DType::f64));
  std::vector<double> units;
  double top = 0;
  RowScales(plain.inputs, plain.given, name)
      .for_each_row([&](int64_t first, std::span<const double> worth) {
        row.read(first, worth);
        top = std::max(top, largest_finite(row.codes()));
        units.insert(units.end(), worth.begin(), worth.end());
      });
  const double least = format.grid != nullptr ? format.grid->step_at(0) : 0x1p-14;
  const double code = std::ldexp(1.0, std::ilogb(std::max(top / 4, least)));
  for (double& unit : units) {
    unit *= code;
  }
  return Tensor::from_values(DType::f64, plain.input(name).shape(), units);
}

bool has_scales(const Problem& plain, std::string_view name) {
  const std::string_view own = name == "v" && plain.given.is_set(kValueDim) ? "k" : name;
  return plain.find(descale_of(own)) != nullptr || plain.find(block_scales_of(own)) != nullptr;
}

void use_unit_scales(Case& plain, const std::string& name) {
  for (const std::string& scales : {descale_of(name), block_scales_of(name)}) {
    if (const auto found = plain.inputs.find(scales); found != plain.inputs.end()) {
      found->second = found->second.clone();
      found->second.fill(1);
    }
  }
}

}  // namespace attncheck
