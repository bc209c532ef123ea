#include "core/presentations/pool_contents.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/contract.h"
#include "core/element_runs.h"
#include "core/hash.h"
#include "core/implementation.h"
#include "core/memory.h"
#include "core/presentations/page_pools.h"
#include "core/stored/descales.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"
#include "core/stored/stored.h"

namespace attncheck {
namespace {

double largest_size(const Tensor& tensor) {
  const double largest = largest_finite(tensor);
  return largest > 0 ? largest : 1;
}

// Numbers of one size, with signs that differ from place to place.
Tensor with_signs(DType dtype, const Shape& shape, double size) {
  std::vector<double> values(element_count(shape));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = mix(0, i) % 2 == 0 ? size : -size;
  }
  return Tensor::from_values(dtype, shape, values);
}

// For an input and its block scales, the bytes to repeat over unused slots. Stale numbers are
// `loudness` times the largest in use, as far as the type goes.
TensorMap stale_patterns(const Problem& plain, const TensorMap& stored, const std::string& name,
                         double loudness) {
  // Primes, so that they fall in step with no head size and no page size.
  constexpr int64_t kElements = 4099;
  constexpr int64_t kRows = 61;
  const DType type = plain.stored_type(name);
  const Tensor* descale = plain.find(descale_of(name));
  // A kernel may dequantize them to the storage type before it masks them. Half of its range leaves
  // room to round up.
  const double room = format_of(plain.storage).largest / 2 / (descale ? largest_size(*descale) : 1);
  if (is_float(type)) {
    const double most = std::min(format_of(type).largest, descale ? room : INFINITY);
    const double loud = loudness * largest_size(stored.at(name));
    return {{name, with_signs(type, {kElements}, std::min(loud, most))}};
  }
  const StoredFormat& format = stored_format(type);
  if (format.block == 0) {
    const double loud = std::min(loudness * largest_size(stored.at(name)), room);
    return {{name, with_signs(type, {kElements}, format.nearest_code(loud))}};
  }
  const int64_t channels = plain.input(name).dim(3);
  const double loud = loudness * largest_size(plain.input(block_scales_of(name)));
  const Codes codes{with_signs(DType::f32, {kRows, channels}, format.grid->largest),
                    Tensor::zeros(DType::f32, {kRows, format.blocks_in(channels)})};
  codes.block_scales.fill(format.nearest_block_scale(std::min(loud, room / format.grid->largest)));
  const StoredRows rows = format.pack(codes);
  return {{name, rows.bytes}, {block_scales_of(name), rows.block_scales.value_or(Tensor())}};
}

void repeat_over(const Tensor& pool, const Tensor& pattern) {
  for (int64_t done = 0; done < pool.byte_count(); done += pattern.byte_count()) {
    std::memcpy(pool.data() + done, pattern.data(),
                std::min(pattern.byte_count(), pool.byte_count() - done));
  }
}

// With `pattern` in every slot, or zeros if that is null.
Tensor empty_pool(const Tensor& rows, int64_t pages, int64_t page_size, const Tensor* pattern) {
  // Twice the gate's largest inputs under --large.
  constexpr double kMostElements = 1.2e9;
  const Shape shape = {pages, rows.dim(1), page_size, rows.dim(3)};
  if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies()) > kMostElements) {
    throw Unsupported(fmt::format("a pool of {} would not fit in memory", to_string(shape)));
  }
  if (pattern == nullptr) {
    return Tensor::zeros(rows.dtype(), shape);
  }
  Tensor pool = uninitialized_tensor(rows.dtype(), shape);
  repeat_over(pool, *pattern);
  return pool;
}

double loudness_of(const std::string& input, Paging::Stale stale) {
  // A stale key would take most of the weight, without overflowing a score that is only masked.
  constexpr double kStaleKeys = 2;
  // A stale value then shows among thousands of right ones.
  constexpr double kStaleValues = 256;
  return stale == Paging::Stale::nan ? NAN : input == "k" ? kStaleKeys : kStaleValues;
}

}  // namespace

TensorMap in_pools(const Problem& plain, const PageTable& table, int64_t pages,
                   Paging::Stale stale) {
  TensorMap stored = encode(plain);
  const bool pages_descales = DescaleShape(plain.given).follows_rows();
  TensorMap patterns;
  std::map<std::string, double> stale_descales;
  for (const std::string input : {"k", "v"}) {
    if (stale == Paging::Stale::zeros || !stored.contains(input)) {
      continue;
    }
    patterns.merge(stale_patterns(plain, stored, input, loudness_of(input, stale)));
    if (const Tensor* descale = plain.find(descale_of(input)); descale && pages_descales) {
      // The codes are loud already, and both together must not overflow f16.
      stale_descales[input] = stale == Paging::Stale::nan ? NAN : largest_size(*descale);
    }
  }
  const Shape lengths = key_counts(plain.inputs);
  for (const std::string& name : tensors_by_key(stored)) {
    if (name.ends_with("_descale") && !pages_descales) {
      continue;
    }
    const Tensor* pattern = patterns.contains(name) ? &patterns.at(name) : nullptr;
    const Tensor pool = empty_pool(stored.at(name), pages, table.page_size, pattern);
    scatter_pages(keys_by_sequence(stored.at(name), lengths, plain.find("cu_seqlens") != nullptr),
                  table, pool);
    stored[name] = pool;
  }
  finish_descales(plain, stored, stale_descales);
  return stored;
}

}  // namespace attncheck
