// The ways in which kernels misread codes and their scales.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/implementation.h"
#include "core/stored/codes.h"
#include "core/stored/descales.h"
#include "core/stored/names.h"
#include "core/stored/stored.h"
#include "properties/variants/softmax_storage.h"

namespace attncheck::suites {
namespace {

Tensor mapped_values(const Tensor& tensor, const std::function<double(double)>& change) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), change);
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

// As if every index along the axis were 0.
Tensor first_for_all(const Tensor& tensor, int axis) {
  return tensor.slice(axis, 0, 1).broadcast_to(tensor.shape());
}

class StorageReadings {
 public:
  StorageReadings(const Problem& plain, Conventions& found)
      : stored_(as_stored(plain).to_case()), found_(found) {
    stored_.example = nullptr;
  }

  void add_all() {
    for (const std::string input : {"q", "k", "v"}) {
      if (const auto type = type_named_for(input, stored_.params)) {
        add_code_readings(input, *type);
      }
      add_scale_readings(descale_of(input));
    }
    add_exchanges(descale_of("k"), descale_of("v"));
    add_exchanges(descale_of("q"), descale_of("k"));
    add_exchanges(block_scales_of("k"), block_scales_of("v"));
    add_shared_misreadings();
    add_other_bias();
    add_latent_readings();
  }

 private:
  bool has(const std::string& name) const { return stored_.inputs.contains(name); }
  const Tensor& input(const std::string& name) const { return stored_.inputs.at(name); }

  Case& add(const std::string& description, const TensorMap& changed = {}) {
    Case& reading = found_.emplace_back(Convention{description, stored_}).reading;
    for (const auto& [name, tensor] : changed) {
      reading.inputs[name] = tensor;
    }
    return reading;
  }

  // By description.
  static std::vector<std::pair<std::string, Tensor>> misread_descale(const Tensor& descale) {
    std::vector<std::pair<std::string, Tensor>> all = {
        {"ignored", mapped_values(descale, [](double) { return 1; })},
        {"divided by, in place of multiplied by",
         mapped_values(descale, [](double x) { return 1 / x; })},
        {"applied twice", mapped_values(descale, [](double x) { return x * x; })}};
    for (const DType narrow : {DType::bf16, DType::f16}) {
      all.emplace_back("rounded to " + name_of(narrow), descale.cast(narrow).cast(descale.dtype()));
    }
    const Names axes = descale.rank() == 2 ? Names{"sequence", "head"}
                                           : Names{"batch item", "head", "token", "block"};
    for (int axis = 0; axis < descale.rank() && descale.rank() > 1; ++axis) {
      all.emplace_back(fmt::format("taken from the first {} for all", axes[axis]),
                       first_for_all(descale, axis));
    }
    const double first = descale.values().at(0);
    all.emplace_back("read as one number, its first",
                     mapped_values(descale, [=](double) { return first; }));
    return all;
  }

  void add_scale_readings(const std::string& name) {
    if (!has(name) || input(name).size() == 0) {
      return;
    }
    for (const auto& [how, tensor] : misread_descale(input(name))) {
      add(fmt::format("{} {}", name, how), {{name, tensor}});
    }
  }

  // One loader often serves all tensors. A reading has to have the same words in cases that differ
  // in which of them have a descale or this type.
  void add_shared_misreadings() {
    std::map<std::string, TensorMap> by_description;
    for (const std::string name : {"q", "k", "v"}) {
      if (has(descale_of(name)) && input(descale_of(name)).size() > 0) {
        for (const auto& [how, tensor] : misread_descale(input(descale_of(name)))) {
          by_description["every descale " + how][descale_of(name)] = tensor;
        }
      }
      if (const auto type = type_named_for(name, stored_.params)) {
        for (const auto& [how, codes] : misread_codes(input(name), *type)) {
          by_description["its quantized inputs " + how][name] = codes;
        }
      }
    }
    for (const auto& [description, changed] : by_description) {
      retype(add(description, changed));
    }
  }

  Tensor descale_or_ones(const std::string& name) const {
    if (has(descale_of(name))) {
      return input(descale_of(name));
    }
    const DescaleShape descale(stored_.params);
    const Shape& shape = input(name).shape();
    const Tensor ones = Tensor::zeros(
        DType::f32, descale.shape_for(stored_.inputs, shape, descale.entries_in_row(shape[3])));
    ones.fill(1);
    return ones;
  }

  // Unlike reading the codes as another type, that makes no NaN of the largest ones.
  void add_other_bias() {
    using enum DType;
    const auto type = type_named_for("k", stored_.params);
    if (type < e4m3 || type > e5m2fnuz) {
      return;
    }
    const double factor = type >= e4m3fnuz ? 2 : 0.5;
    TensorMap changed;
    for (const std::string name : {"q", "k", "v"}) {
      if (type_named_for(name, stored_.params) == type) {
        changed[descale_of(name)] =
            mapped_values(descale_or_ones(name), [=](double x) { return x * factor; });
      }
    }
    add(fmt::format("its {} codes read with the exponent bias of {}", name_of(*type),
                    factor > 1 ? "the types without fnuz" : "the fnuz types"),
        changed);
  }

  void add_exchanges(const std::string& first, const std::string& second) {
    if (!has(first) || !has(second) || input(first).shape() != input(second).shape()) {
      return;
    }
    add(fmt::format("{} and {} exchanged", first, second),
        {{first, input(second)}, {second, input(first)}});
    add(fmt::format("{} used for {} too", first, second), {{second, input(first)}});
    add(fmt::format("{} used for {} too", second, first), {{first, input(second)}});
  }

  static Tensor with_nibbles_exchanged(const Tensor& bytes, int64_t block_bytes, int64_t header) {
    const Tensor changed = bytes.clone();
    for (int64_t i = 0; i < changed.size(); ++i) {
      std::byte& byte = changed.data()[i];
      byte = i % block_bytes < header ? byte : byte << 4 | byte >> 4;
    }
    return changed;
  }

  static std::vector<std::pair<std::string, Tensor>> misread_codes(const Tensor& codes,
                                                                   DType type) {
    using enum DType;
    if (type == q4_0 || type == mxfp4 || type == nvfp4) {
      return {{"with the two halves of each byte exchanged",
               type == q4_0 ? with_nibbles_exchanged(codes, 18, 2)
                            : with_nibbles_exchanged(codes, 1, 0)}};
    }
    std::vector<std::pair<std::string, Tensor>> all;
    if (type >= e4m3 && type <= e5m2fnuz) {
      for (const DType other : {e4m3, e5m2, e4m3fnuz, e5m2fnuz}) {
        all.emplace_back("read as " + name_of(other), codes.viewed_as(other));
      }
      const double least = std::ldexp(1.0, fp8_codes(type).least_exponent);
      all.emplace_back("with subnormal codes taken as 0",
                       mapped_values(codes, [=](double x) { return std::abs(x) < least ? 0 : x; }));
    }
    return all;
  }

  static void retype(Case& reading) {
    for (const std::string input : {"q", "k", "v"}) {
      if (reading.inputs.contains(input) && is_quantized(reading.inputs.at(input).dtype())) {
        reading.params = reading.params.without(type_param_of(input));
      }
    }
  }

  void add_code_readings(const std::string& name, DType type) {
    for (const auto& [how, codes] : misread_codes(input(name), type)) {
      retype(add(fmt::format("{} {}", name, how), {{name, codes}}));
    }
  }

  void add_latent_readings() {
    if (!stored_.params.is_set(kValueDim)) {
      return;
    }
    const Problem plain = validate(stored_);
    const int64_t width = plain.dim("Dv");
    const int64_t channels = plain.dim("D");
    const auto add_plain = [&](const std::string& description, const Tensor& q, const Tensor& v) {
      Case& reading = add(description, {{"q", q}, {"k", plain.input("k")}, {"v", v}});
      reading.params = plain.params.without(kValueDim).without("k_type");
      reading.inputs.erase(descale_of("k"));
      reading.inputs.erase(block_scales_of("k"));
    };
    add_plain("values taken from the last channels of k", input("q"),
              plain.input("k").slice(3, channels - width, channels));
    if (input("q").dim(3) == channels) {
      const Tensor shortened = input("q").clone();
      shortened.slice(3, width, channels).fill(0);
      add_plain("scores from only the first value_dim channels", shortened, plain.input("v"));
    }
  }

  Case stored_;
  Conventions& found_;
};

}  // namespace

void add_storage_readings(const Problem& problem, Conventions& found) try {
  // About two dozen copies of the codes follow, which take an eighth of the values' bytes each.
  if (has_stored_form(problem) && problem.input("k").byte_count() <= kMostCopiedBytes / 4) {
    StorageReadings(problem, found).add_all();
  }
} catch (const Unsupported&) {
  // Blocks of descales that follow the pages have no form without them.
}

}  // namespace attncheck::suites
