#include "core/contract.h"

#include <algorithm>
#include <cfloat>
#include <cstdlib>

#include "core/error.h"

namespace attncheck {
namespace {

const Names kContracts = {"strict", "fused", "eager", "tf32"};

// In the order of Role.
const Names kRoles = {"operand",     "query", "summand", "score",
                      "accumulator", "state", "tanh",    "intermediate"};

// Tensor cores cut f32 to 10 fraction bits without rounding, which doubles the unit.
Format tf32_format() {
  return {"tf32", 0x1p-10, format_of(DType::f32).tiny, FLT_MAX, /*truncates=*/true};
}

// The accuracy that NVIDIA states for tanh.approx.f32.
Format approximate_tanh() {
  return {"2^-11", 0x1p-11, format_of(DType::f32).tiny, FLT_MAX};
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

Contract Contract::parse(std::string_view text) {
  Contract contract;
  contract.name_ = text;
  Names items = split(text, ',');
  contract.base_ = "fused";
  if (items.front().find('=') == std::string::npos) {
    contract.base_ = items.front();
    items.erase(items.begin());
  }
  if (!contains(kContracts, contract.base_)) {
    refuse_unknown("precision contract", contract.base_, kContracts);
  }
  for (const std::string& item : items) {
    const Names sides = split(item, '=');
    if (sides.size() != 2) {
      refuse("a contract's override is written ROLE=TYPE, found '{}'", item);
    }
    const auto role = std::find(kRoles.begin(), kRoles.end(), sides[0]);
    if (role == kRoles.end()) {
      refuse_unknown("precision role", sides[0], kRoles);
    }
    contract.overrides_.emplace_back(static_cast<Role>(role - kRoles.begin()),
                                     parse_format(sides[1]));
  }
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

Precision Contract::for_storage(DType storage) const {
  Precision precision{storage};
  precision.formats.fill(format_of(accumulator_type(storage)));
  const auto allow = [&](std::initializer_list<Role> roles, const Format& format) {
    for (const Role role : roles) {
      precision.formats[static_cast<size_t>(role)] = format;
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
  for (const auto& [role, format] : overrides_) {
    allow({role}, format);
  }
  return precision;
}

}  // namespace attncheck
