#include "properties/generators/stored_values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_map>

#include "core/contract.h"
#include "core/element_runs.h"
#include "core/hash.h"
#include "core/presentations/page_pools.h"
#include "core/stored/descales.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

// Rounding to a 4-bit code adds up to a third, which still leaves this inside f16.
constexpr double kLargestForF16 = 40'000;

double power_of_two_below(double x) {
  return std::ldexp(1.0, std::ilogb(x));
}

// In its own type, where it saturates.
void multiply(Tensor& tensor, double factor) {
  const double largest = format_of(tensor.dtype()).largest;
  std::vector<double> values = tensor.values();
  for (double& value : values) {
    value = std::isfinite(value) ? std::clamp(value * factor, -largest, largest) : value;
  }
  tensor = Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

std::vector<double> all_codes(const CodeGrid& grid, bool symmetric) {
  std::vector<double> codes = {0};
  double code = grid.step_at(0);
  while (code <= grid.largest) {
    codes.insert(codes.end(), {code, -code});
    code += grid.step_at(code);
  }
  if (grid.has_negative_zero) {
    codes.push_back(-0.0);
  }
  if (grid.lowest < -grid.largest && !symmetric) {
    codes.push_back(grid.lowest);
  }
  return codes;
}

class Scaler {
 public:
  Scaler(Case& drawn, const std::string& name, const Storing& storing)
      : drawn_(drawn),
        name_(name),
        storing_(storing),
        range_(storing.inputs.at(name).range),
        format_(stored_format(*type_named_for(name, drawn.params))),
        shape_(drawn.inputs.at(name).shape()),
        values_(drawn.inputs.at(name).values()),
        worth_(values_.size(), 1),
        seed_(mix(storing.seed, name)) {
    for (double& value : values_) {
      const bool is_limited = storing.stays_in_f16 && std::isfinite(value);
      value = is_limited ? std::clamp(value, -kLargestForF16, kLargestForF16) : value;
    }
  }

  // A kernel may fold the keys' descale into its queries, where subnormal codes would overflow
  // them.
  void leave_room_for(const Tensor& queries) {
    if (storing_.stays_in_f16 && range_ == CodeRange::subnormal && format_.grid != nullptr &&
        largest_finite(queries) * largest_finite(values_) > kLargestForF16 * top_code()) {
      range_ = CodeRange::loose;
    }
  }

  // Returns the factor that its values have gained.
  double run(bool may_gain) {
    double gain = 1;
    if (storing_.inputs.at(name_).has_descale) {
      add_descale();
    } else if (may_gain && (format_.block == 0 ? format_.grid != nullptr : has_subnormal_f16())) {
      gain = fill_range();
    }
    if (format_.block > 0) {
      add_block_scales();
    }
    const bool has_room = storing_.inputs.at(name_).has_descale || format_.block > 0 || gain != 1;
    if (range_ == CodeRange::every && format_.grid != nullptr && has_room) {
      draw_codes();
    }
    drawn_.inputs[name_] = Tensor::from_values(DType::f64, shape_, values_);
    return gain;
  }

 private:
  bool has_whole_codes() const { return format_.grid->step_at(0) == 1; }

  // In ggml's blocks it is the scale that can be subnormal.
  bool has_subnormal_f16() const {
    return range_ == CodeRange::subnormal && format_.block > 0 && !format_.scales_apart;
  }

  // What the largest value is to be, before any descale.
  double top_code() const {
    if (has_subnormal_f16()) {
      return format_.grid->largest * 0x1p-15;
    }
    if (format_.type == DType::nvfp4) {
      // Its descale leaves the block scales their own range.
      const CodeGrid& scales = fp8_codes(*format_.scales_apart);
      const double subnormal = std::ldexp(2.0, scales.least_exponent);
      return format_.grid->largest * (range_ == CodeRange::subnormal ? subnormal : scales.largest);
    }
    if (range_ != CodeRange::subnormal) {
      return format_.grid->largest;
    }
    return has_whole_codes() ? 4 : std::ldexp(2.0, format_.grid->least_exponent);
  }

  // A factor on a scale, so that equal values still get scales far enough apart to show a mix-up.
  double slack(uint64_t bits) const {
    const double unit = (signed_unit(bits) + 1) / 2;
    if (range_ == CodeRange::full || range_ == CodeRange::every) {
      // Drawn codes are larger on average than those of Gaussian values.
      return range_ == CodeRange::full ? 1 : (1 + unit) / 2;
    }
    // Whole numbers lose a bit for each doubling, and floating codes do not.
    const bool is_roomy = range_ == CodeRange::loose && !has_whole_codes() &&
                          (format_.block == 0 || format_.type == DType::mxfp4);
    return 1 + unit * (is_roomy ? 3 : 1);
  }

  double descale_for(double largest, uint64_t bits) const {
    if (format_.grid == nullptr || (format_.block > 0 && format_.type != DType::nvfp4)) {
      // The type or its block scales do the fitting.
      return static_cast<float>(1.25 + 0.75 * signed_unit(bits));
    }
    return static_cast<float>((largest > 0 ? largest : 1) / top_code() * slack(bits));
  }

  // For each token of `k` or `v`, its sequence and its place in that.
  std::vector<std::pair<int64_t, int64_t>> places_of_tokens(int64_t b) const {
    const bool packed = drawn_.inputs.contains("cu_seqlens");
    const Shape lengths = packed ? key_counts(drawn_.inputs) : Shape{shape_[2]};
    std::vector<std::pair<int64_t, int64_t>> places;
    for (int64_t n = 0; n < std::ssize(lengths); ++n) {
      for (int64_t token = 0; token < lengths[n]; ++token) {
        places.emplace_back(packed ? n : b, token);
      }
    }
    return places;
  }

  // Rows with the same `group` share a descale. Those with the same `place` get the same one for
  // the same values, so that sequences can share pages.
  struct RowGroup {
    uint64_t group;
    uint64_t place;
  };

  std::vector<RowGroup> groups_of_rows(const DescaleShape& descale) const {
    std::vector<RowGroup> groups;
    if (!descale.follows_rows()) {
      for (const uint64_t entry : descale.entries_of_rows(drawn_.inputs, name_, shape_)) {
        groups.push_back({entry, entry});
      }
      return groups;
    }
    const Shape& block = descale.block();
    const int64_t page_size = name_ == "q" ? 0 : storing_.page_size;
    // Copies and pages land anywhere, so along those axes a block has to be all of them.
    const bool spans_items = block[0] > 1 && (storing_.will_be_copied || page_size > 0);
    const bool spans_heads = block[1] > 1 && storing_.will_be_copied;
    for (int64_t b = 0; b < shape_[0]; ++b) {
      const auto places = page_size > 0 ? places_of_tokens(b) : decltype(places_of_tokens(b))();
      for (int64_t h = 0; h < shape_[1]; ++h) {
        for (int64_t token = 0; token < shape_[2]; ++token) {
          const auto [item, key] = page_size > 0 ? places[token] : std::pair(b / block[0], token);
          const int64_t page = page_size > 0 && !spans_items ? key / page_size : 0;
          const int64_t slot = page_size > 0 ? key % page_size : key;
          const uint64_t place = mix(mix(spans_heads ? 0 : h / block[1], page), slot / block[2]);
          groups.push_back({mix(place, spans_items ? 0 : item), place});
        }
      }
    }
    return groups;
  }

  void add_descale() {
    const DescaleShape descale(drawn_.params);
    const std::vector<RowGroup> groups = groups_of_rows(descale);
    const int64_t width = descale.entries_in_row(shape_[3]);
    const auto channels_of = [&](std::vector<double>& all, int64_t entry) {
      const int64_t first = entry % width * descale.block()[3];
      return std::span(all).subspan(entry / width * shape_[3] + first,
                                    std::min(descale.block()[3], shape_[3] - first));
    };
    std::vector<double> entries(groups.size() * width);
    std::unordered_map<uint64_t, double> largest;
    for (int64_t i = 0; i < std::ssize(entries); ++i) {
      double& so_far = largest[mix(groups[i / width].group, i % width)];
      so_far = std::max(so_far, largest_finite(channels_of(values_, i)));
    }
    for (int64_t i = 0; i < std::ssize(entries); ++i) {
      const auto [group, place] = groups[i / width];
      const double top = largest.at(mix(group, i % width));
      const uint64_t bits = mix(mix(mix(seed_, place), i % width), std::bit_cast<uint64_t>(top));
      entries[i] = descale_for(top, bits);
      std::ranges::fill(channels_of(worth_, i), entries[i]);
    }
    drawn_.inputs[descale_of(name_)] =
        Tensor::from_values(DType::f32, {shape_[0], shape_[1], shape_[2], width}, entries);
  }

  void add_block_scales() {
    std::vector<double> scales;
    const int64_t count = format_.block;
    std::vector<double> block(count);
    for (int64_t first = 0; first < std::ssize(values_); first += count) {
      std::transform(&values_[first], &values_[first] + count, &worth_[first], block.begin(),
                     std::divides());
      const double fitted = format_.fitted_block_scale(block);
      const uint64_t bits = mix(mix(seed_, first % shape_[3]), std::bit_cast<uint64_t>(fitted));
      scales.push_back(format_.nearest_block_scale(fitted * slack(bits)));
      for (int64_t i = first; i < first + count; ++i) {
        worth_[i] *= scales.back();
      }
    }
    const Shape shape = {shape_[0], shape_[1], shape_[2], format_.blocks_in(shape_[3])};
    drawn_.inputs[block_scales_of(name_)] = Tensor::from_values(DType::f32, shape, scales);
  }

  // Without any scale, the values themselves have to lie where the codes are.
  double fill_range() {
    // Past this, the queries that make up for it would leave the normal numbers of f16.
    constexpr double kMostKeyGainInF16 = 256;
    const double largest = largest_finite(values_);
    if (largest == 0 || (range_ == CodeRange::loose && !has_whole_codes())) {
      return 1;
    }
    const double top = storing_.stays_in_f16 ? std::min(top_code(), kLargestForF16) : top_code();
    double gain = power_of_two_below(top / largest);
    if (storing_.stays_in_f16 && name_ == "k" && std::max(gain, 1 / gain) > kMostKeyGainInF16) {
      gain = std::clamp(gain, 1 / kMostKeyGainInF16, kMostKeyGainInF16);
      range_ = CodeRange::full;
    }
    for (double& value : values_) {
      value *= gain;
    }
    return gain;
  }

  void draw_codes() {
    // A copy changes the signs of values.
    const std::vector<double> codes = all_codes(*format_.grid, storing_.will_be_copied);
    for (size_t i = 0; i < values_.size(); ++i) {
      values_[i] = codes[mix(seed_, i) % codes.size()] * worth_[i];
    }
  }

  Case& drawn_;
  const std::string& name_;
  const Storing& storing_;
  CodeRange range_;
  const StoredFormat& format_;
  Shape shape_;
  std::vector<double> values_;
  std::vector<double> worth_;  // of a code of 1, in each element
  uint64_t seed_;
};

}  // namespace

void put_values_in_keys(Case& drawn) {
  // Gaussian values stay below it. Larger ones would drown the scores that a probe has made.
  constexpr double kLargestQuietValue = 4;
  const Tensor q = drawn.inputs.at("q");
  const Tensor k = drawn.inputs.at("k");
  const Tensor v = drawn.inputs.at("v");
  const int64_t own = k.dim(3) - v.dim(3);
  const double loudness = std::max(largest_finite(v) / kLargestQuietValue, 1.0);
  Tensor for_values = q.slice(3, own, q.dim(3));
  multiply(for_values, 1 / power_of_two_below(loudness));
  drawn.inputs["q"] = concatenate({for_values, q.slice(3, 0, own)}, 3);
  drawn.inputs["k"] = concatenate({v.cast(k.dtype()), k.slice(3, 0, own)}, 3);
  drawn.inputs.erase("v");
  drawn.params = drawn.params.with_integer(kValueDim, v.dim(3));
}

void add_scales(Case& drawn, const Storing& storing) {
  const auto queries = storing.inputs.find("q");
  const bool queries_can_make_up = queries == storing.inputs.end() || queries->second.has_descale;
  // The keys come first, because their gain changes the queries.
  for (const std::string name : {"k", "v", "q"}) {
    if (!storing.inputs.contains(name)) {
      continue;
    }
    const bool may_gain = name == "v" || (name == "k" && queries_can_make_up);
    Scaler scaler(drawn, name, storing);
    if (name == "k" && storing.inputs.at(name).has_descale) {
      scaler.leave_room_for(drawn.inputs.at("q"));
    }
    const double gain = scaler.run(may_gain);
    if (name == "k" && gain != 1) {
      multiply(drawn.inputs.at("q"), 1 / gain);
    }
  }
}

}  // namespace attncheck
