#include "core/element_runs.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/codecs.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

// Indices are few, and each vectorized loop lengthens the build.
template <class Codec>
constexpr bool kHoldsMuchData =
    !std::is_same_v<Codec, codecs::Native<typename Codec::Stored>> ||
    std::is_floating_point_v<typename Codec::Stored> || sizeof(typename Codec::Stored) == 1;

template <class Codec, class T>
void load_elements(Codec codec, ElementRun run, T* __restrict values) {
  const auto* stored = reinterpret_cast<const typename Codec::Stored*>(run.data);
  for (int64_t i = 0; i < run.count; ++i) {
    values[i] = static_cast<T>(codec.load(stored[i * run.stride]));
  }
}

template <class Codec, class T>
void store_elements(Codec codec, ElementRun run, const T* values) {
  auto* stored = reinterpret_cast<typename Codec::Stored*>(run.data);
  for (int64_t i = 0; i < run.count; ++i) {
    stored[i * run.stride] = codec.store(values[i]);
  }
}

// Calls convert(codec, run), with a stride that the compiler knows if it is 1.
template <class Convert>
void convert_run(const ElementRun& run, Convert convert) {
  codecs::with_codec(run.dtype, [&]<class Codec>(Codec codec) {
    if constexpr (kHoldsMuchData<Codec>) {
      if (run.stride == 1) {
        return vectorized([&] { convert(codec, {run.dtype, run.data, run.count}); });
      }
    }
    convert(codec, run);
  });
}

}  // namespace

void for_each_run(const Tensor& tensor, const std::function<void(const ElementRun&)>& visit) {
  const int64_t size = tensor.size();
  if (size == 0) {
    return;
  }
  const Shape& shape = tensor.shape();
  const Shape& strides = tensor.strides();
  ElementRun run{tensor.dtype(), tensor.data(), 1};
  int outer = tensor.rank();  // how many axes lie outside a run
  for (; outer > 0; --outer) {
    const int axis = outer - 1;
    if (shape[axis] > 1 && run.count == 1) {
      run.stride = strides[axis];
    } else if (shape[axis] > 1 && strides[axis] != run.count * run.stride) {
      break;
    }
    run.count *= shape[axis];
  }
  Shape index(outer);
  for (int64_t offset = 0; run.position < size; run.position += run.count) {
    run.data = tensor.data() + offset * byte_size(run.dtype);
    visit(run);
    for (int axis = outer - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) {
        break;
      }
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

template <class T>
void read_run(const ElementRun& run, T* values) {
  convert_run(run, [values](auto codec, ElementRun own) { load_elements(codec, own, values); });
}

template <class T>
void write_run(const ElementRun& run, const T* values) {
  convert_run(run, [values](auto codec, ElementRun own) { store_elements(codec, own, values); });
}

template void read_run(const ElementRun&, float*);
template void read_run(const ElementRun&, double*);
template void write_run(const ElementRun&, const float*);
template void write_run(const ElementRun&, const double*);

void for_each_values(const Tensor& tensor,
                     const std::function<void(std::span<const double>, int64_t)>& visit) {
  // A quarter of a level 1 cache.
  std::array<double, 1024> values;
  for_each_run(tensor, [&](const ElementRun& run) {
    for (int64_t first = 0; first < run.count; first += std::ssize(values)) {
      const ElementRun part = run.part(first, std::min(std::ssize(values), run.count - first));
      read_run(part, values.data());
      visit(std::span(values).first(part.count), part.position);
    }
  });
}

double largest_finite(const Tensor& tensor) {
  double largest = 0;
  for_each_values(tensor, [&](std::span<const double> values, int64_t) {
    largest = std::max(largest, vectorized([values] { return largest_finite(values); }));
  });
  return largest;
}

}  // namespace attncheck
