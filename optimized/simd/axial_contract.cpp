#include <algorithm>

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"
#include "optimized/simd/lattice.h"

namespace attncheck::simd {
namespace {

// With 32 cells to a line, a slab and its result take 32 KiB of the first-level cache.
constexpr int64_t kSlabWidth = 128;

// One kernel and no holes: the lines that start in one run of memory are one product.
void contract_slabs(const Rows& x, const Rows& kernel, const Lines& lines, const Rows& out) {
  const Buffer weights = Buffer::uninitialized(lines.length, lines.length);
  kernel.read(weights);
  const int64_t width = lines.step * x.width;
  const int64_t slabs = blocks_of(kSlabWidth, width);
  const int64_t count = x.count / (lines.length * lines.step) * slabs;
  const auto slab_of = [&](const Rows& rows, int64_t index) {
    const Rows all = {rows.data, rows.dtype, 0, width, width};
    const int64_t first = index % slabs * kSlabWidth;
    return all.slice(index / slabs * lines.length, lines.length)
        .columns(first, std::min(kSlabWidth, width - first));
  };
  const double work = static_cast<double>(x.count) * x.width * lines.length;
  parallel_for(blocks_of(kLinesPerTask, count), work, [&](int64_t task) {
    const Buffer spare(lines.length, std::min(kSlabWidth, width), 0);
    const Buffer result = Buffer::uninitialized(lines.length, std::min(kSlabWidth, width));
    const int64_t end = std::min(count, (task + 1) * kLinesPerTask);
    for (int64_t index = task * kLinesPerTask; index < end; ++index) {
      const Rows slab = slab_of(x, index);
      multiply({lines.length, padded(slab.width), lines.length, as_is(weights), slab.floats(spare),
                result});
      slab_of(out, index).write(result);
    }
  });
}

void contract_lines(const Rows& x, const Tensor& kernel, const Tensor* valid, const Lines& lines,
                    const Rows& out) {
  const std::vector<uint8_t> present = presence_of(valid, lines.count * lines.length);
  const int64_t kernel_stride = kernel.rank() == 3 ? kernel.strides()[0] : 0;
  const int64_t count = x.count / lines.length;
  const double work = static_cast<double>(x.count) * x.width * lines.length;
  parallel_for(blocks_of(kLinesPerTask, count), work, [&](int64_t task) {
    const LineKernel line_kernel(lines.length);
    const Buffer by_key(lines.length, lines.length, 0);
    const Buffer values(lines.length, x.width, 0);
    const Buffer result = Buffer::uninitialized(lines.length, x.width);
    std::vector<int64_t> places;
    const int64_t begin = task * kLinesPerTask;
    for (int64_t line = begin; line < std::min(count, begin + kLinesPerTask); ++line) {
      if (line == begin || kernel_stride != 0) {
        Rows::of(kernel).moved(line * kernel_stride).read_transposed(by_key);
      }
      const int64_t first_row = lines.cell(line, 0);
      const int64_t first_cell = first_row % std::ssize(present);
      places.clear();
      for (int64_t place = 0; place < lines.length; ++place) {
        if (present[first_cell + place * lines.step] != 0) {
          x.slice(first_row + place * lines.step, 1).read(values.from(std::ssize(places)));
          places.push_back(place);
        }
      }
      line_kernel.take_rows(by_key, places, lines.length);
      if (valid != nullptr) {
        line_kernel.renormalize(std::ssize(places), lines.length);
      }
      line_kernel.apply(std::ssize(places), lines.length, values, x.width, result);
      Rows own = out.slice(first_row, lines.length);
      own.stride *= lines.step;
      own.write(result);
    }
  });
}

}  // namespace

void run_axial_contract(const Problem& problem, const TensorMap& outputs) {
  const Lines lines = Lines::along(LatticeShape::of(problem).axes, problem.params.integer("axis"));
  const Tensor x = flattened(problem.input("x"));
  const Rows out = Rows::of(flattened(outputs.at("out")));
  const Tensor& kernel = problem.input("kernel");
  const Tensor* valid = problem.find("valid");
  if (valid == nullptr && kernel.rank() == 2) {
    contract_slabs(Rows::of(x), Rows::of(kernel), lines, out);
  } else {
    contract_lines(Rows::of(x), kernel, valid, lines, out);
  }
}

}  // namespace attncheck::simd
