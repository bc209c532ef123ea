#include <algorithm>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

constexpr int kMaxLatticeRank = 6;

void declare_axial_contract(Binder& binder) {
  const Names lattice = declare_lattice(binder);
  const int64_t axis = binder.params().integer("axis");
  if (axis >= std::ssize(lattice)) {
    refuse("parameter 'axis': expected an index below the lattice's rank {}, found {}",
           lattice.size(), axis);
  }
  const std::string& length = lattice[axis];
  binder.define("M", binder.peek("x").size() / binder.dim("C") / binder.dim(length));
  if (binder.peek("kernel").rank() >= 3) {
    binder.input("kernel", {"M", length, length});
  } else {
    binder.input("kernel", {length, length});
  }
}

}  // namespace

Names declare_lattice(Binder& binder) {
  Names axes = binder.params().flag("time") ? Names{"B", "T"} : Names{"B"};
  const Tensor& x = binder.peek("x");
  const int rank = x.rank() - static_cast<int>(axes.size()) - 1;
  if (rank < 1 || rank > kMaxLatticeRank) {
    refuse("tensor 'x': expected shape [{},*shape,C] with 1 to {} lattice axes, found {}",
           join(axes, ","), kMaxLatticeRank, to_string(x.shape()));
  }
  Names lattice;
  for (int axis = 0; axis < rank; ++axis) {
    lattice.push_back(fmt::format("A{}", axis));
  }
  axes.insert(axes.end(), lattice.begin(), lattice.end());
  axes.emplace_back("C");
  binder.input("x", axes);
  binder.output("out", axes);
  binder.define("rank", rank);

  if (const Tensor* valid = binder.optional("valid", lattice)) {
    const std::vector<float> present = valid->values<float>();
    if (std::find(present.begin(), present.end(), 1) == present.end()) {
      refuse("tensor 'valid': expected at least one present cell, found none");
    }
  }
  return lattice;
}

std::vector<Dimension> lattice_dims(DimTrait of_time) {
  std::vector<Dimension> dims = {{"B", Counts::batch_items, {independent}},
                                 {"T", Counts::frames, {of_time}},
                                 {"rank", Counts::axes}};
  for (int axis = 0; axis < kMaxLatticeRank; ++axis) {
    dims.push_back({fmt::format("A{}", axis), Counts::cells});
  }
  dims.push_back({"C", Counts::channels});
  return dims;
}

Variant axial_contract() {
  std::vector<Dimension> dims = lattice_dims(independent);
  dims.push_back({"M", Counts::lines, {derived}});
  return {.name = "axial_contract",
          .summary = "a kernel applied along one axis of a dense or sparse lattice",
          .params = {{"axis", Kind::count, ""}, {"time", Kind::flag, "false"}},
          .dims = dims,
          .inputs = {hidden_states(kAxesVary, {TensorTrait::values}),
                     {"valid", kAxesVary, TensorRole::mask},
                     {"kernel", kAxesVary}},
          .outputs = {result(kAxesVary)},
          .declare = declare_axial_contract,
          .claims = {{"masked-lattice"}, {"linearity"}, {"hidden-nan"}, {"unused-nan"}}};
}

}  // namespace attncheck::schemas
