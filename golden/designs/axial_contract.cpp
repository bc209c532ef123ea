#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_axial_contract(Sketch& sketch) {
  sketch.settle("C", 3);
  const int64_t cells = draw_lattice(sketch);
  const int64_t length = lattice_length(sketch, sketch.params().integer("axis"));
  sketch.define("A", length);
  sketch.define("M", cells / length);
  sketch.add("kernel", {"A", "A"}, uniform(0.05, 1));
}

bool is_present(const Shape& cell) {
  return std::reduce(cell.begin(), cell.end()) % 3 != 2;
}

}  // namespace

int64_t draw_lattice(Sketch& sketch) {
  Names axes = {"B"};
  int64_t cells = sketch.settle("B", 1);
  if (sketch.params().flag("time")) {
    axes.emplace_back("T");
    cells *= sketch.settle("T", 3);
  }
  int64_t usual_rank = 0;
  while (sketch.has_size_for(fmt::format("A{}", usual_rank))) {
    ++usual_rank;
  }
  const int64_t rank = sketch.settle("rank", usual_rank == 0 ? 2 : usual_rank);
  Names lattice;
  for (int64_t axis = 0; axis < rank; ++axis) {
    lattice.push_back(fmt::format("A{}", axis));
    // Unless a design says otherwise, the lattice is 3 by 4.
    const int64_t length = sketch.settle(lattice.back(), axis < 2 ? 3 + axis : 2);
    cells = element_count({cells, length});
  }
  axes.insert(axes.end(), lattice.begin(), lattice.end());
  axes.emplace_back("C");
  sketch.add("x", axes);
  sketch.add_optional("valid", lattice, TensorRole::mask);
  return cells;
}

int64_t lattice_length(const Sketch& sketch, int64_t axis) {
  if (axis >= sketch.size("rank")) {
    refuse("its lattice has no axis {}", axis);
  }
  return sketch.size(fmt::format("A{}", axis));
}

Pattern most_cells() {
  return [](const Place& at) { return is_present(at.index) ? 1 : 0; };
}

Pattern nan_where_absent() {
  return except(normal(), NAN, [](const Place& at) {
    return !is_present({at.index.begin() + 1, at.index.end() - 1});
  });
}

Family axial_contract_family() {
  const Choice sparse = {"valid", most_cells()};
  const Choice per_line = {"kernel", uniform(0.05, 1), {"M", "A", "A"}};
  const Pattern first_line_dead = except(all(1), 0, [](const Place& at) { return at[-2] == 0; });
  // Pairs that leave this share of their size, on either side of the guard's 1e-3.
  const auto cancelling = [](double left) { return cycle({64 * (1 + left), -64}); };
  const Pattern loud_last = cycle({1, 1, 1, 8192});
  const Pattern last_absent = cycle({1, 1, 1, 0});
  Family family{
      "axial_contract",
      "axis=1",
      draw_axial_contract,
      {{"dense", "a transposed kernel", "B=2", {{"kernel", normal()}}},
       {"rank-1", "a lattice of one axis", "axis=0 A0=9", {sparse}},
       {"rank-3", "an axis folded without moving it", "axis=0 A0=3 A1=2 A2=4", {per_line}},
       {"rank-3-middle", "lines numbered in the wrong order", "A0=2 A1=3 A2=4", {per_line, sparse}},
       {"rank-6", "the highest rank", "axis=3 A0=2 A1=1 A2=2 A3=3 A4=2 A5=2 C=1", {sparse}},
       {"time", "the kernels of the first frame used for all", "time=true B=2 T=2", {per_line}},
       {"long-axis", "a line longer than one tile", "A0=2 A1=33 C=5", {sparse}},
       {"all-present", "an all-true `valid` taken as none", "", {{"valid", all(1)}}},
       {"dead-line", "NaN on a line with no present cell", "", {{"valid", first_line_dead}}},
       {"negative-kernel",
        "a guard without its absolute value",
        "",
        {sparse, {"kernel", uniform(-1, -0.05)}}},
       {"tiny-kernel",
        "an absolute threshold in the guard",
        "",
        {sparse, {"kernel", uniform(0x1p-23, 0x1p-22)}}},
       {"cancelling-kernel",
        "a missing or absolute guard",
        "",
        {{"valid", all(1)}, {"kernel", cancelling(0x1p-13)}}},
       {"nearly-cancelling-kernel",
        "a guard that fires too early",
        "",
        {{"valid", all(1)}, {"kernel", cancelling(0x1p-3)}}},
       {"loud-absent-cell",
        "absent cells counted by the guard",
        "",
        {{"valid", last_absent}, {"kernel", loud_last}}},
       {"constants",
        "roundings that add up on equal inputs",
        "axis=0 A0=40 C=1",
        {{"x", all(1.1)}, {"kernel", all(0.3)}}},
       {"absent-nan",
        "absent cells multiplied by 0",
        "time=false",
        {sparse, {"x", nan_where_absent()}},
        {},
        kHiddenNan}}};
  family.with_gradients = {{"dense", "a kernel that is not transposed"},
                           {"rank-3-middle", "the renormalization missing from grad.kernel"},
                           {"dead-line", "NaN from a line with no present cell"}};
  family.values = "x";
  return family;
}

}  // namespace attncheck::golden
