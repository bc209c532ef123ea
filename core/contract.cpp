#include "core/contract.h"

#include <algorithm>
#include <cfloat>
#include <cstdlib>

#include "core/error.h"

namespace attncheck {
namespace {

const Names kContracts = {"strict", "fused", "eager", "tf32"};

// In the order of Role.
const Names kRoles = {"operand", "query", "summand",      "score", "accumulator",
                      "state",   "tanh",  "intermediate", "exp",   "values"};

// Narrowest first.
const std::vector<Relaxation> kRelaxations = {
    {"3xtf32", "forms each f32 product from three TF32 products, as CUTLASS does"},
    {"polynomial-exp2", "takes exp2 from a cubic polynomial, as FlashAttention 4 does"},
    {"flush-f16", "flushes f16 subnormals to zero, as MI200's matrix units do"},
    {"truncated-operands", "truncates the operands of its products, such as softmax weights"},
    {"truncated", "truncates in every conversion to 16 bits, as Composable Kernel does"},
    {"bf16-products", "rounds the f32 operands of its products to bf16, as a TPU does"},
};

// The roles of what goes into a matrix unit.
constexpr std::array kFactors = {Role::operand, Role::query, Role::summand};

// Tensor cores cut f32 to 10 fraction bits without rounding, which doubles the unit.
Format tf32_format() {
  return {"tf32", 0x1p-10, format_of(DType::f32).tiny, FLT_MAX, /*truncates=*/true};
}

// The accuracy that NVIDIA states for tanh.approx.f32.
Format approximate_tanh() {
  return {"2^-11", 0x1p-11, format_of(DType::f32).tiny, FLT_MAX};
}

// An operand is a TF32 number and a remainder of up to 2^-10, which is rounded to TF32 (2^-21). The
// product of two remainders is left out, which costs each operand 2^-21 more, always toward zero.
Format three_tf32_format() {
  return {"3xtf32", 0x1p-20, format_of(DType::f32).tiny, FLT_MAX, /*truncates=*/true};
}

// The next power of two above 8.8e-5, the largest error of FlashAttention 4's cubic.
Format polynomial_exp2() {
  return {"2^-13", 0x1p-13, format_of(DType::f32).tiny, FLT_MAX};
}

Format truncating(Format format) {
  if (format.name == "f16" || format.name == "bf16") {
    format.unit *= 2;
    format.tiny *= 2;
    format.truncates = true;
  }
  return format;
}

// Twice f16's smallest normal number, since a value that is a little above it may come out below.
Format flushing(Format format) {
  if (format.name == "f16") {
    format.tiny = 0x1p-13;
    format.flushes = true;
  }
  return format;
}

Format& format_for(Role role, Precision& precision) {
  return precision.formats[static_cast<size_t>(role)];
}

// These give a role another format, unless it has a coarser one already.
void relax_formats(const Names& relaxations, Precision& precision) {
  const auto loosen = [&](Role role, const Format& format) {
    if (format.unit > precision[role].unit) {
      format_for(role, precision) = format;
    }
  };
  for (const Role role : kFactors) {
    if (precision.storage == DType::f32 && contains(relaxations, "3xtf32")) {
      loosen(role, three_tf32_format());
    }
    if (precision.storage == DType::f32 && contains(relaxations, "bf16-products")) {
      loosen(role, format_of(DType::bf16));
    }
  }
  if (precision.storage != DType::f64 && contains(relaxations, "polynomial-exp2")) {
    loosen(Role::exp, polynomial_exp2());
  }
}

// These change how the roles that have 16 bits are converted.
void relax_conversions(const Names& relaxations, Precision& precision) {
  if (contains(relaxations, "truncated")) {
    std::ranges::transform(precision.formats, precision.formats.begin(), truncating);
    precision.truncates_outputs = byte_size(precision.storage) == 2;
  } else if (contains(relaxations, "truncated-operands")) {
    for (const Role role : kFactors) {
      format_for(role, precision) = truncating(precision[role]);
    }
  }
  if (contains(relaxations, "flush-f16")) {
    std::ranges::transform(precision.formats, precision.formats.begin(), flushing);
    precision.flushes_f16 = precision.storage == DType::f16;
  }
}

Names relaxation_names() {
  Names names;
  for (const Relaxation& relaxation : kRelaxations) {
    names.push_back(relaxation.text);
  }
  names.insert(names.end(), Quantization::words().begin(), Quantization::words().end());
  return names;
}

Format parse_format(const std::string& text) {
  if (text == "tf32") {
    return tf32_format();
  }
  char* end = nullptr;
  const double unit = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0') {
    return format_of(parse_float_type(text));
  }
  // Past 1/8, fewer than three bits are left and no budget would be informative.
  if (!(unit > 0 && unit <= 0.125)) {
    refuse("a unit roundoff must be above 0 and at most 0.125, found {}", text);
  }
  return {text, unit, format_of(DType::f32).tiny, FLT_MAX};
}

}  // namespace

// `tiny` is 16 times the error of one underflow, since kernels may offset the softmax maximum by a
// few binades. f16 underflows gradually (2^-25); the others may flush to zero.
Format format_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
      return {"f64", 0x1p-53, 0x1p-1018, DBL_MAX};
    case DType::f32:
      return {"f32", 0x1p-24, 0x1p-122, FLT_MAX};
    case DType::f16:
      return {"f16", 0x1p-11, 0x1p-21, 65504};
    case DType::bf16:
      return {"bf16", 0x1p-8, 0x1p-122, 0x1.fep127};
    default:
      throw std::logic_error("not a floating type");
  }
}

Format Precision::of_output(DType dtype) const {
  const Format format = truncates_outputs ? truncating(format_of(dtype)) : format_of(dtype);
  return flushes_f16 ? flushing(format) : format;
}

Contract Contract::parse(std::string_view text) {
  Contract contract;
  contract.name_ = text;
  Names items = split(text, ',');
  contract.base_ = "fused";
  const Names relaxations = relaxation_names();
  if (items.front().find('=') == std::string::npos && !contains(relaxations, items.front())) {
    contract.base_ = items.front();
    items.erase(items.begin());
  }
  if (!contains(kContracts, contract.base_)) {
    Names known = kContracts;
    known.insert(known.end(), relaxations.begin(), relaxations.end());
    refuse_unknown("precision contract", contract.base_, known);
  }
  for (const std::string& item : items) {
    if (Quantization::has_item(item)) {
      continue;
    }
    if (contains(relaxations, item)) {
      contract.relaxations_.push_back(item);
      continue;
    }
    const Names sides = split(item, '=');
    if (sides.size() != 2) {
      refuse("a contract's override is written ROLE=TYPE, found '{}'; its relaxations are {}", item,
             join(relaxations, ", "));
    }
    const auto role = std::find(kRoles.begin(), kRoles.end(), sides[0]);
    if (role == kRoles.end()) {
      Names known = kRoles;
      known.insert(known.end(), Quantization::keys().begin(), Quantization::keys().end());
      refuse_unknown("precision role", sides[0], known);
    }
    contract.overrides_.emplace_back(static_cast<Role>(role - kRoles.begin()),
                                     parse_format(sides[1]));
  }
  contract.quantization_ = Quantization::parse(items);
  return contract;
}

std::vector<Contract> Contract::ladder(DType storage) {
  switch (storage) {
    case DType::f64:
      return {strict()};
    case DType::f32:
      return {strict(), parse("tf32")};
    default:
      return {strict(), fused(), parse("eager")};
  }
}

std::vector<Relaxation> Contract::hardware(DType storage) {
  std::vector<Relaxation> found;
  for (const Relaxation& relaxation : kRelaxations) {
    if (fused().with(relaxation.text).for_storage(storage) != fused().for_storage(storage)) {
      found.push_back(relaxation);
    }
  }
  if (storage != DType::f64) {
    found.push_back(
        {"values=f16", "sums the weighted values in a 16-bit accumulator, as ggml does in f16"});
  }
  if (storage == DType::bf16) {
    found.push_back({"values=bf16", "sums the weighted values in a 16-bit accumulator, in bf16"});
  }
  return found;
}

Contract Contract::with(std::string_view item) const {
  return parse(name_ + "," + std::string(item));
}

Contract Contract::with(const Quantization& allowed) const {
  Names items = split(name_, ',');
  std::erase_if(items, Quantization::has_item);
  std::ranges::copy(allowed.items(), std::back_inserter(items));
  return items.empty() ? fused() : parse(join(items, ","));
}

Precision Contract::for_storage(DType storage) const {
  Precision precision{.storage = storage, .quantization = quantization_};
  precision.formats.fill(format_of(accumulator_type(storage)));
  const auto allow = [&](std::initializer_list<Role> roles, const Format& format) {
    for (const Role role : roles) {
      format_for(role, precision) = format;
    }
  };
  const Format stored = format_of(storage);
  allow({Role::operand}, stored);
  if (base_ != "strict" && byte_size(storage) == 2) {
    allow({Role::query, Role::summand}, stored);
    allow({Role::tanh}, approximate_tanh());
  }
  if (base_ == "eager") {
    allow({Role::score, Role::state, Role::tanh, Role::intermediate}, stored);
  }
  if (base_ == "tf32" && storage == DType::f32) {
    allow({Role::operand, Role::query, Role::summand}, tf32_format());
  }
  relax_formats(relaxations_, precision);
  for (const auto& [role, format] : overrides_) {
    allow({role}, format);
  }
  relax_conversions(relaxations_, precision);
  return precision;
}

}  // namespace attncheck
