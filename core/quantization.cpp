#include "core/quantization.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "core/error.h"
#include "core/stored/codes.h"

namespace attncheck {
namespace {

// In the order of Fp8Sums.
const Names kFp8SumNames = {"f32", "flushed", "unflushed"};

// Whole kernels: FlashAttention 3, and SageAttention with either kind of v.
const std::map<std::string, Quantization> kQuantizingKernels = {
    {"fp8",
     {.q = {DType::e4m3},
      .k = {DType::e4m3},
      .v = {DType::e4m3},
      .weights = {DType::e4m3},
      .sums = Fp8Sums::unflushed}},
    {"int8",
     {.q = {DType::i8},
      .k = {DType::i8},
      .v = {DType::f16, DType::e4m3},
      .weights = {DType::f16, DType::e4m3},
      .sums = Fp8Sums::flushed}}};

const std::map<std::string, bool Quantization::*> kQuantizationFlags = {
    {"ggml", &Quantization::q_follows_k},
    {"unsmoothed", &Quantization::unsmoothed},
    {"unscaled", &Quantization::unscaled},
    {"normalized-weights", &Quantization::normalized},
    {"rounded-sum", &Quantization::rounded_sum}};

struct QuantizedTensor {
  std::string name;
  Grids Quantization::*grids;
  Names known;
};

const std::vector<QuantizedTensor> kQuantizedTensors = {
    {"q", &Quantization::q, {"f16", "e4m3", "e5m2", "int8", "q8_0"}},
    {"k", &Quantization::k, {"f16", "e4m3", "e5m2", "int8"}},
    {"v", &Quantization::v, {"f16", "e4m3", "e5m2"}},
    {"weights", &Quantization::weights, {"f16", "e4m3", "e5m2"}}};

void require_choice(const std::string& key, const std::string& value, const Names& known) {
  if (!contains(known, value)) {
    refuse("a contract's {}= takes {}, found '{}'", key, join(known), value);
  }
}

double parse_prescale(const std::string& text) {
  // A weight of 1 has to fit.
  const double largest = fp8_codes(DType::e4m3).largest;
  char* end = nullptr;
  const double prescale = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(prescale >= 1 && prescale <= largest)) {
    refuse("a contract's prescale= takes a number from 1 to {}, found '{}'", largest, text);
  }
  return prescale;
}

int64_t parse_block_rows(const std::string& text) {
  const auto rows = text == "tensor" ? Quantization::kWholeTensor : parse_count(text).value_or(0);
  if (rows == 0) {
    refuse("a contract's block= takes a number of rows above 0, or 'tensor', found '{}'", text);
  }
  return std::min(rows, Quantization::kWholeTensor);
}

void assign(const std::string& key, const std::string& value, Quantization& allowed) {
  if (key == "prescale") {
    allowed.prescale = parse_prescale(value);
  } else if (key == "block") {
    allowed.block_rows = parse_block_rows(value);
  } else if (key == "sums") {
    require_choice(key, value, kFp8SumNames);
    allowed.sums =
        static_cast<Fp8Sums>(std::ranges::find(kFp8SumNames, value) - kFp8SumNames.begin());
  } else {
    const auto& tensor = *std::ranges::find(kQuantizedTensors, key, &QuantizedTensor::name);
    require_choice(key, value, tensor.known);
    (allowed.*tensor.grids).insert(parse_stored_type(value));
  }
}

void require_sense(const Quantization& allowed) {
  const auto require = [](bool is_given, const char* item, bool applies, const char* needed) {
    if (is_given && !applies) {
      refuse("a contract's {} means nothing without {}", item, needed);
    }
  };
  const Quantization usual;
  const bool has_weights = has_fp8(allowed.weights);
  const char* weights = "fp8 weights: add fp8 or weights=e4m3";
  require(allowed.prescale != usual.prescale, "prescale=", has_weights, weights);
  require(allowed.normalized, "normalized-weights", has_weights, weights);
  require(allowed.rounded_sum, "rounded-sum", has_weights, weights);
  require(allowed.unscaled, "unscaled",
          has_fp8(allowed.q) || has_fp8(allowed.k) || has_fp8(allowed.v),
          "an input that is rounded to fp8: add fp8, or q=e4m3 or the like");
  require(allowed.unsmoothed, "unsmoothed", allowed.k.contains(DType::i8),
          "int8 keys: add int8 or k=int8");
  require(allowed.block_rows != usual.block_rows, "block=", allowed.has_int8(),
          "int8 scores: add int8, q=int8 or k=int8");
}

bool has_grids_of(const Quantization& allowed, const Quantization& kernel) {
  return std::ranges::all_of(kQuantizedTensors, [&](const QuantizedTensor& tensor) {
    return std::ranges::includes(allowed.*tensor.grids, kernel.*tensor.grids);
  });
}

}  // namespace

bool has_fp8(const Grids& grids) {
  return std::ranges::any_of(grids, is_fp8);
}

Grids ggml_query_grids(DType k) {
  switch (k) {
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
    case DType::nvfp4:
      return {DType::q8_0};
    case DType::f16:
    case DType::bf16:
      return {k};
    default:
      return {};
  }
}

const Names& Quantization::words() {
  static const Names kWords = [] {
    Names all;
    for (const auto& [name, kernel] : kQuantizingKernels) {
      all.push_back(name);
    }
    for (const auto& [name, flag] : kQuantizationFlags) {
      all.push_back(name);
    }
    return all;
  }();
  return kWords;
}

const Names& Quantization::keys() {
  static const Names kKeys = {"q", "k", "v", "weights", "sums", "prescale", "block"};
  return kKeys;
}

bool Quantization::has_item(const std::string& item) {
  const Names sides = split(item, '=');
  return sides.size() == 2 ? contains(keys(), sides[0]) : contains(words(), item);
}

Quantization Quantization::parse(const Names& items) {
  Quantization allowed;
  // A detail overrides a whole kernel's, wherever it stands.
  for (const std::string& item : items) {
    if (kQuantizingKernels.contains(item)) {
      allowed = allowed.joined(kQuantizingKernels.at(item));
    }
  }
  for (const std::string& item : items) {
    const Names sides = split(item, '=');
    if (kQuantizationFlags.contains(item)) {
      allowed.*kQuantizationFlags.at(item) = true;
    } else if (sides.size() == 2 && has_item(item)) {
      assign(sides[0], sides[1], allowed);
    }
  }
  require_sense(allowed);
  return allowed;
}

Names Quantization::items() const {
  Names all;
  Quantization said;
  for (const auto& [name, kernel] : kQuantizingKernels) {
    if (has_grids_of(*this, kernel)) {
      all.push_back(name);
      said = said.joined(kernel);
    }
  }
  for (const QuantizedTensor& tensor : kQuantizedTensors) {
    for (const DType grid : this->*tensor.grids) {
      if (!(said.*tensor.grids).contains(grid)) {
        all.push_back(tensor.name + "=" + stored_name_of(grid));
      }
    }
  }
  if (sums != said.sums) {
    all.push_back("sums=" + kFp8SumNames[static_cast<size_t>(sums)]);
  }
  if (prescale != said.prescale) {
    all.push_back(fmt::format("prescale={}", prescale));
  }
  if (block_rows != said.block_rows) {
    all.push_back("block=" + (block_rows == kWholeTensor ? "tensor" : std::to_string(block_rows)));
  }
  for (const auto& [name, flag] : kQuantizationFlags) {
    if (this->*flag) {
      all.push_back(name);
    }
  }
  return all;
}

Quantization Quantization::joined(const Quantization& other) const {
  Quantization both = *this;
  for (const QuantizedTensor& tensor : kQuantizedTensors) {
    (both.*tensor.grids).insert((other.*tensor.grids).begin(), (other.*tensor.grids).end());
  }
  for (const auto& [name, flag] : kQuantizationFlags) {
    both.*flag = both.*flag || other.*flag;
  }
  both.sums = std::max(sums, other.sums);
  both.prescale = std::min(prescale, other.prescale);
  both.block_rows = std::max(block_rows, other.block_rows);
  return both;
}

}  // namespace attncheck
