#include <fmt/core.h>

#include "properties/checks/masked_lattice.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

Fill positive_kernel(Draft& /*draft*/) {
  return [](const Element& e) { return 0.05 + e.uniform(); };
}

Fill signed_kernel(Draft& /*draft*/) {
  return gaussian();
}

Fill constant_kernel(Draft& /*draft*/) {
  return constant(0.3);
}

// Rows sum to far less than the guard's 1e-3, and yet do not cancel.
Fill tiny_kernel(Draft& draft) {
  // The second is below any absolute guard too, and f16 cannot hold it.
  const bool is_half = draft.dtype() == DType::f16;
  const double size = is_half ? 0x1p-14 : draft.one_of("kernel size", {0x1p-14, 0x1p-30});
  return [=](const Element& e) { return size * (1 + e.uniform()); };
}

// Neighbours cancel, leaving a share of each pair on either side of the guard's 1e-3.
Fill cancelling_kernel(Draft& draft) {
  constexpr double kRemainders[] = {0x1p-10, 0x1p-13, 0x1p-7, 0x1p-4, 0};
  const int64_t first = draft.below("first remainder", std::ssize(kRemainders));
  const double size = draft.one_of("kernel size", {1, 64});
  const bool one_pair = draft.chance("one pair in a row", 0.5);
  return [=](const Element& e) {
    const double left = kRemainders[(first + e[-2]) % std::ssize(kRemainders)];
    // bf16 cannot hold 1 + left, but it can hold the remainder in cells of its own.
    return size * (one_pair && e[-1] > 1 ? left / 4 : e[-1] % 2 == 0 ? 1 + left : -1);
  };
}

// Where the heavy key is absent, the others are below the guard's share of the whole row.
Fill lopsided_kernel(Draft& /*draft*/) {
  return [](const Element& e) { return e[-1] == e[-2] ? 1024 : 0x1p-7 * (1 + e.uniform()); };
}

struct ContractionFills {
  Fill (*kernel)(Draft&) = positive_kernel;
  Fill x = {};  // in place of Gaussian values with the case's edges
};

void draw_axial_contract(Draft& draft) {
  const auto fills = draft.fills<ContractionFills>();
  const bool fixed = draft.is_fixed("axis");
  const int64_t cells = Shape{12, 80, 300}[std::min(static_cast<size_t>(draft.size()), size_t{2})];
  const LatticeDraft lattice =
      draw_lattice(draft, cells, fixed ? draft.fixed().integer("axis") + 1 : 1, 0.3);
  draft.set("axis",
            fixed ? draft.fixed().integer("axis") : draft.below("axis", std::ssize(lattice.shape)));
  const int64_t length = lattice.shape[draft.params().integer("axis")];
  const int64_t channels =
      draft.dim("C", draft.size() == Size::small ? Shape{1, 3, 8, 17, 32, 65} : Shape{1, 2, 3, 8});
  // A dense line sums its cells with weights up to 1.
  draft.add("x", lattice.x_shape(channels), fills.x ? fills.x : gaussian(value_size(draft, 64)));
  Shape kernel = {length, length};
  if (draft.chance("a kernel per line", 0.5)) {
    kernel.insert(kernel.begin(), element_count(lattice.x_shape(1)) / length);
  }
  draft.add("kernel", kernel, fills.kernel(draft));
}

Conventions axial_contract_conventions(const Problem& problem) {
  Case transposed = problem.to_case();
  transposed.inputs["kernel"] = problem.input("kernel").swap_axes(-1, -2);
  Conventions found = {{"the kernel transposed", transposed}};
  for (int64_t axis = 0; axis < problem.dim("rank"); ++axis) {
    const std::string assignment = fmt::format("axis={}", axis);
    found.push_back({assignment, with_params(problem, {assignment})});
  }
  return found;
}

}  // namespace

Suite axial_contract() {
  using namespace prefer;
  const Preferences sparse = {valid(true)};
  const auto near_the_guard = [&](const char* name, const ContractionFills& fills) -> Probe {
    return {.name = name, .largest = Size::small, .preferred = sparse, .fills = fills};
  };
  return {.default_cases = 336,
          .draw = draw_axial_contract,
          .probes = {kRandom,
                     {.name = "signed kernel",
                      .graded = true,
                      .fills = ContractionFills{signed_kernel}},
                     near_the_guard("tiny kernel", {tiny_kernel}),
                     near_the_guard("cancelling kernel", {cancelling_kernel}),
                     near_the_guard("lopsided kernel", {lopsided_kernel}),
                     kConstants.filling(ContractionFills{constant_kernel, constant(1.1)})},
          .preferred_by_property = {{"hidden-nan", sparse}, {"unused-nan", sparse}},
          .real_shapes =
              {{kLattices,
                {rank(2), A0(1030), A1(2), C(8), axis(0), a_kernel_per_line(false), time(false)}},
               {kLattices, {rank(3), A0(17), A1(16), A2(9), C(64), time(false)}},
               {kLattices, {B(33), rank(2), A0(5), A1(7), C(256), time(false)}},
               {kLattices,
                {rank(2), A0(260), A1(65), C(4), axis(1), a_kernel_per_line(false), time(false)}}},
          .edges = with_each({Edge::huge_values, Edge::tiny_values}),
          .conceal_more = conceal_absent,
          .checks = {{"masked-lattice", contraction_lattice_laws}},
          .conceal_unused = conceal_absent,
          .conventions = axial_contract_conventions};
}

}  // namespace attncheck::suites
