#include "selftest/faults/append_codes.h"

#include <algorithm>
#include <cmath>

#include "core/stored/formats.h"
#include "selftest/faults/cache_append.h"

namespace attncheck::faults {
namespace {

enum class Encoding {
  divides,
  by_reciprocal,
  descale_ignored,
  multiplies,
  descale_of_keys,
  descale_in_bf16,
  quotient_in_storage_type,
  unsaturated,
  saturates_at_240,
  clamps_before_dividing,
  truncates,
  ties_away,
  flushes_subnormals,
  fnuz_as_fn,
};

struct EncodingEntry {
  const char* name;
  const char* description;
  Encoding encoding;
};

constexpr EncodingEntry kWrongEncodings[] = {
    {"append-descale-ignored", "tokens are cast without their descale", Encoding::descale_ignored},
    {"append-descale-multiplies", "tokens are multiplied by their descale", Encoding::multiplies},
    {"append-descale-of-keys", "values are divided by k_descale", Encoding::descale_of_keys},
    {"append-descale-in-bf16", "the descale is rounded to bf16", Encoding::descale_in_bf16},
    {"append-quotient-in-16-bits", "the quotient is rounded to the tokens' type first",
     Encoding::quotient_in_storage_type},
    {"append-unsaturated", "what overflows becomes NaN or infinite, or wraps around",
     Encoding::unsaturated},
    {"append-saturates-at-240", "every type is clamped to the range of e4m3fnuz",
     Encoding::saturates_at_240},
    {"append-clamps-before-dividing", "the token is clamped to the codes' range, and then divided",
     Encoding::clamps_before_dividing},
    {"append-codes-truncated", "quotients are rounded toward 0", Encoding::truncates},
    {"append-ties-away", "a tie between two fp8 codes goes away from 0", Encoding::ties_away},
    {"append-subnormal-codes-flushed", "subnormal codes become 0", Encoding::flushes_subnormals},
    {"append-fnuz-as-fn", "an e4m3fnuz pool gets the bits of e4m3", Encoding::fnuz_as_fn},
};

float descale_in_use(const Problem& problem, const std::string& tokens, Encoding encoding) {
  const Tensor* given =
      problem.find((encoding == Encoding::descale_of_keys ? "k" : tokens) + "_descale");
  if (given == nullptr || encoding == Encoding::descale_ignored) {
    return 1;
  }
  return given->cast(encoding == Encoding::descale_in_bf16 ? DType::bf16 : DType::f32)
      .values<float>()[0];
}

float quotient_of(float x, float descale, Encoding encoding, DType storage, float largest) {
  switch (encoding) {
    case Encoding::by_reciprocal:
      return x * (1 / descale);
    case Encoding::multiplies:
      return x * descale;
    case Encoding::quotient_in_storage_type:
      return static_cast<float>(round_to(storage, x / descale));
    case Encoding::clamps_before_dividing:
      return std::clamp(x, -largest, largest) / descale;
    case Encoding::saturates_at_240:
      return std::clamp(x / descale, -240.0F, 240.0F);
    default:
      return x / descale;
  }
}

// In steps of the grid at that size.
double rounded_steps(double steps, Encoding encoding, DType type) {
  if (encoding == Encoding::truncates) {
    return std::trunc(steps);
  }
  const bool uses_roundf = encoding == Encoding::by_reciprocal && type == DType::i8;
  return encoding == Encoding::ties_away || uses_roundf ? std::round(steps) : std::rint(steps);
}

uint8_t encoded_byte(float quotient, DType type, Encoding encoding) {
  const CodeGrid& grid = *stored_format(type).grid;
  const double lowest = encoding == Encoding::by_reciprocal ? -grid.largest : grid.lowest;
  // An unsaturated one still has to fit an int.
  const double reach = encoding == Encoding::unsaturated ? 1024 : 1;
  const double clamped = std::clamp<double>(quotient, reach * lowest, reach * grid.largest);
  const double step = grid.step_at(std::isnan(clamped) ? 0 : clamped);
  const double code = rounded_steps(clamped / step, encoding, type) * step;
  if (type == DType::i8) {
    return static_cast<uint8_t>(std::isnan(code) ? 0 : static_cast<int>(code));
  }
  const bool is_flushed = encoding == Encoding::flushes_subnormals &&
                          std::abs(code) < std::ldexp(1.0, grid.least_exponent);
  return to_fp8_bits(type, is_flushed ? 0 * code : code);
}

Tensor encoded_tokens(const Problem& problem, const std::string& tokens, Encoding encoding) {
  const Tensor& given = problem.input(tokens);
  const DType pool = problem.input(tokens + "_cache").dtype();
  if (!is_quantized(pool)) {
    return given;
  }
  const DType type =
      encoding == Encoding::fnuz_as_fn && pool == DType::e4m3fnuz ? DType::e4m3 : pool;
  const auto largest = static_cast<float>(stored_format(type).grid->largest);
  const float descale = descale_in_use(problem, tokens, encoding);
  Tensor codes = Tensor::zeros(pool, given.shape());
  std::byte* next = codes.data();
  for (const float x : given.values<float>()) {
    const float quotient = quotient_of(x, descale, encoding, given.dtype(), largest);
    *next++ = static_cast<std::byte>(encoded_byte(quotient, type, encoding));
  }
  return codes;
}

ImplementationPtr encoding_kernel(Traits traits, Encoding encoding) {
  traits.asks_for = {"quantized_pools"};
  const Kernel kernel = [encoding](const Problem& problem, const TensorMap& outputs) {
    Problem encoded = problem;
    for (const std::string tokens : {"k", "v"}) {
      encoded.inputs[tokens] = encoded_tokens(problem, tokens, encoding);
    }
    append_with(Slip::none, encoded, outputs);
  };
  return make_implementation(std::move(traits), {{"cache_append", kernel}});
}

}  // namespace

Tensor tokens_for_pool(const Problem& problem, const std::string& tokens) {
  const Tensor& given = problem.input(tokens);
  return is_quantized(given.dtype()) ? given : encoded_tokens(problem, tokens, Encoding::divides);
}

std::vector<FaultyKernel> quantizing_append_faults() {
  std::vector<FaultyKernel> kernels;
  for (const EncodingEntry& entry : kWrongEncodings) {
    std::vector dtypes = {DType::f16, DType::bf16};
    if (entry.encoding != Encoding::quotient_in_storage_type) {
      dtypes.insert(dtypes.begin(), DType::f32);
    }
    kernels.push_back({.name = entry.name,
                       .kind = "quantizing writes",
                       .description = entry.description,
                       .variant = "cache_append",
                       .dtypes = dtypes,
                       .implementation = encoding_kernel(
                           {.name = entry.name, .summary = entry.description}, entry.encoding)});
  }
  return kernels;
}

std::vector<ImplementationPtr> quantizing_append_controls() {
  return {encoding_kernel({.name = "append-by-reciprocal",
                           .summary = "times 1/descale, and int8 by roundf, from -127 to 127",
                           .contract = Contract::strict(),
                           .keeps_promises = true},
                          Encoding::by_reciprocal)};
}

}  // namespace attncheck::faults
