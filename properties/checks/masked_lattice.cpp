#include "properties/checks/masked_lattice.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "properties/generators/fill.h"
#include "reference/lattice.h"

namespace attncheck {
namespace {

using reference::Lattice;

std::string axis_name(int64_t axis) {
  return fmt::format("A{}", axis);
}

int first_lattice_axis(const Problem& problem) {
  return problem.input_spec("x").axis_of("A0").value();
}

// True for the absent cells, in a shape that broadcasts to `x`.
Tensor absent_cells(const Lattice& lattice) {
  Shape shape = lattice.shape;
  shape.push_back(1);
  std::vector<double> absent;
  absent.reserve(lattice.present.size());
  for (const bool present : lattice.present) {
    absent.push_back(present ? 0 : 1);
  }
  return Tensor::from_values(DType::boolean, shape, absent);
}

// [M,1,A]: for each line, true at its absent places.
Tensor absent_places(const Problem& problem, const Lattice& lattice) {
  const int64_t axis = problem.params.integer("axis");
  const auto lines = lattice.lines(axis);
  return make_tensor(DType::boolean, {problem.dim("M"), 1, lattice.shape[axis]}, 0,
                     [&](const Element& e) {
                       return lattice.present[lines[e[0] % std::ssize(lines)].cells[e[2]]] ? 0 : 1;
                     });
}

Check all_of(std::vector<Check> checks) {
  std::erase_if(checks, [](const Check& check) { return !check; });
  return [checks = std::move(checks)](Trial& trial) {
    for (const Check& check : checks) {
      check(trial);
    }
  };
}

// `changed` is the same problem in other coordinates, and `restore` maps its output back.
Check same_answer(const Case& changed, const std::string& when,
                  const std::function<Tensor(const Tensor&)>& restore) {
  return [=, problem = validate(changed)](Trial& trial) {
    if (const auto got = trial.run(problem, when)) {
      trial.expect_right({{"out", restore(got->at("out"))}}, when);
    }
  };
}

Check padding(const Subject& subject, int64_t axis) {
  const Problem& original = subject.problem();
  const Lattice lattice(original);
  Case padded = original.to_case();
  padded.inputs.emplace("valid", make_tensor(DType::boolean, lattice.shape, 0, constant(1)));
  const Problem problem = validate(padded);
  const int64_t before = subject.draw("pad before", 2);
  const int64_t added = 1 + subject.draw("pad", 2);
  const Range own = {before, before + lattice.shape[axis]};
  for (const TensorSpec& spec : problem.input_specs) {
    Shape shape = spec.shape;
    std::vector<int> padded_axes;
    for (int i = 0; i < std::ssize(shape); ++i) {
      if (spec.axes[i] == axis_name(axis)) {
        shape[i] += added;
        padded_axes.push_back(i);
      }
    }
    const Fill fill = spec.role == TensorRole::mask ? constant(0) : gaussian();
    Tensor inner = padded.inputs[spec.name] = make_tensor(spec.dtype, shape, subject.seed, fill);
    for (const int i : padded_axes) {
      inner = inner.slice(i, own.begin, own.end);
    }
    inner.copy_from(problem.input(spec.name));
  }
  const int x_axis = first_lattice_axis(problem) + static_cast<int>(axis);
  return same_answer(padded, fmt::format("after padding axis {} with {} absent cells", axis, added),
                     [=](const Tensor& out) { return out.slice(x_axis, own.begin, own.end); });
}

// Swaps two neighbouring lattice axes. Such swaps generate every relabelling.
Check relabelling(const Subject& subject, const std::function<void(int, Case&)>& relabel_params) {
  const Problem& problem = subject.problem();
  if (problem.dim("rank") < 2) {
    return {};
  }
  const auto axis = static_cast<int>(subject.draw("swap", problem.dim("rank") - 1));
  const int x_axis = first_lattice_axis(problem) + axis;
  const auto swap_cells = [=](const Tensor& x) { return x.swap_axes(x_axis, x_axis + 1); };
  Case swapped = problem.to_case();
  swapped.inputs["x"] = swap_cells(problem.input("x"));
  if (const Tensor* valid = problem.find("valid")) {
    swapped.inputs["valid"] = valid->swap_axes(axis, axis + 1);
  }
  relabel_params(axis, swapped);
  return same_answer(swapped, fmt::format("after swapping axes {} and {}", axis, axis + 1),
                     swap_cells);
}

int64_t after_swap(int64_t axis, int first) {
  if (axis == first) {
    return first + 1;
  }
  return axis == first + 1 ? first : axis;
}

void relabel_contraction(const Problem& problem, int first, Case& swapped) {
  const int64_t axis = problem.params.integer("axis");
  swapped.params = swapped.params.with_integer("axis", after_swap(axis, first));
  const Tensor& kernel = problem.input("kernel");
  if (kernel.rank() == 3) {
    // The lines are numbered over the other axes, and so in a new order.
    const Lattice lattice(problem);
    Shape shape = lattice.shape;
    shape[axis] = 1;
    shape.insert(shape.begin(), lattice.frames);
    shape.push_back(kernel.dim(1) * kernel.dim(2));
    swapped.inputs["kernel"] =
        kernel.reshape(shape).swap_axes(first + 1, first + 2).reshape(kernel.shape());
  }
}

void absent_outputs_are_zero(Trial& trial) {
  const Tensor& out = trial.outputs().at("out");
  const Tensor absent = absent_cells(Lattice(trial.problem()));
  const std::vector<float> flags = absent.broadcast_to(out.shape()).values<float>();
  trial.expect_near(
      "out", out, Tensor::zeros(DType::f64, out.shape()),
      [&](int64_t i) { return flags[i] != 0 ? 0.0 : INFINITY; }, "at an absent cell");
}

// A softmax over all keys, renormalized by `valid`, against a softmax over the present ones.
Check masked_softmax(const Subject& subject) {
  const Problem& problem = subject.problem();
  const Lattice lattice(problem);
  const int64_t length = problem.input("kernel").dim(-1);
  const Shape shape = {problem.dim("M"), length, length};
  const Fill positive = [](const Element& e) { return 0.05 + e.uniform(); };
  const Tensor scores = make_tensor(problem.storage, shape, subject.seed, positive);
  const auto normalized = [&](std::vector<double> weights) {
    for (auto row = weights.begin(); row != weights.end(); row += length) {
      const double sum = std::accumulate(row, row + length, 0.0);
      std::transform(row, row + length, row, [&](double w) { return sum > 0 ? w / sum : 0; });
    }
    return Tensor::from_values(problem.storage, shape, weights);
  };
  Case gated = problem.to_case();
  gated.inputs["kernel"] = normalized(scores.values());
  std::vector<double> weights = gated.inputs["kernel"].values();
  const auto absent = absent_places(problem, lattice).broadcast_to(shape).values<float>();
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = absent[i] != 0 ? 0 : weights[i];
  }
  Case masked = problem.to_case();
  masked.inputs.erase("valid");
  masked.inputs["kernel"] = normalized(weights);
  return [first = Subject::derive(gated), second = Subject::derive(masked)](Trial& trial) {
    const std::string when = "with a softmax kernel and `valid`, against masked softmax";
    const auto a = trial.run(first->problem(), when);
    const auto b = trial.run(second->problem(), when);
    if (a && b) {
      // The masked kernel is rounded once more, which one more budget of the first form covers.
      const reference::Allowance& of_a = trial.allowance(*first);
      const reference::Allowance& of_b = trial.allowance(*second);
      const auto tolerance = [&](int64_t i) { return 2 * slack(of_a, i) + slack(of_b, i); };
      trial.expect_near("out", a->at("out"), b->at("out"), tolerance, when);
    }
  };
}

// (K_0 ⊗ K_1 ⊗ …)·x, entry by entry.
Tensor kronecker_product(const std::vector<Tensor>& kernels, const Lattice& lattice,
                         const Tensor& x) {
  std::vector<double> joint = {1};
  int64_t size = 1;
  for (const Tensor& kernel : kernels) {
    const std::vector<double> k = kernel.values();
    const int64_t length = kernel.dim(0);
    std::vector<double> next(joint.size() * k.size());
    for (int64_t i = 0; i < size * length; ++i) {
      for (int64_t j = 0; j < size * length; ++j) {
        next[i * size * length + j] =
            joint[i / length * size + j / length] * k[i % length * length + j % length];
      }
    }
    joint = std::move(next);
    size *= length;
  }
  const int64_t channels = x.dim(-1);
  const std::vector<double> values = x.values();
  std::vector<double> out(values.size());
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t cell = i / channels % lattice.cells;
    for (int64_t j = 0; j < lattice.cells; ++j) {
      out[i] += joint[cell * lattice.cells + j] * values[i + (j - cell) * channels];
    }
  }
  return Tensor::from_values(DType::f64, x.shape(), out);
}

Check kronecker(const Subject& subject) {
  // With values of -1, 0 and 1, every partial sum is an integer up to the number of cells. Up to
  // 256, those are exact in every type, so the two sides have to be equal.
  constexpr int64_t kMostCells = 256;
  const Problem& problem = subject.problem();
  const Lattice lattice(problem);
  if (lattice.cells > kMostCells) {
    return {};
  }
  const auto ternary = [&](const Shape& shape, uint64_t salt) {
    return make_tensor(problem.storage, shape, mix(subject.seed, salt),
                       [](const Element& e) { return static_cast<double>(e.below(3) - 1); });
  };
  std::vector<Tensor> kernels;
  for (const int64_t length : lattice.shape) {
    kernels.push_back(ternary({length, length}, 1 + kernels.size()));
  }
  const Tensor x = ternary(problem.input("x").shape(), 0);
  return [=, wanted = kronecker_product(kernels, lattice, x)](Trial& trial) {
    const std::string when = "after contracting every axis, against the Kronecker product";
    Tensor h = x;
    for (int64_t axis = 0; axis < std::ssize(kernels); ++axis) {
      const Case step{trial.problem().variant->name,
                      trial.problem().given.with_integer("axis", axis),
                      {{"x", h}, {"kernel", kernels[axis]}}};
      const auto got = trial.run(validate(step), when);
      if (!got) {
        return;
      }
      h = got->at("out");
    }
    trial.expect_near(
        "out", h, wanted, [](int64_t) { return 0.0; }, when);
  };
}

}  // namespace

std::vector<Concealment> conceal_absent(const Subject& subject) {
  const Problem& problem = subject.problem();
  const Lattice lattice(problem);
  if (std::ranges::count(lattice.present, false) == 0) {
    return {};
  }
  Concealment absent{"the absent cells", {{"x", absent_cells(lattice)}}};
  const Tensor* kernel = problem.find("kernel");
  if (kernel != nullptr && kernel->rank() == 3) {
    absent.regions["kernel"] = absent_places(problem, lattice);
  }
  return {absent};
}

Check block_lattice_laws(Subject& subject) {
  const Problem& problem = subject.problem();
  const auto relabel = [&](int first, Case& swapped) {
    Shape axes = problem.params.integers("axes");
    for (int64_t& axis : axes) {
      axis = after_swap(axis, first);
    }
    swapped.params = swapped.params.with_integers("axes", axes);
  };
  // Under a softmax gate no mask equals a full one, so padding a dense lattice shows that the gate
  // is a masked softmax.
  const bool can_pad = problem.find("valid") != nullptr || problem.params.word("gate") == "softmax";
  return all_of(
      {absent_outputs_are_zero,
       unaffected_by(subject, conceal_absent(subject), "masked-lattice", Demand::all_exact),
       can_pad ? padding(subject, subject.draw("axis", problem.dim("rank"))) : Check(),
       relabelling(subject, relabel)});
}

Check contraction_lattice_laws(Subject& subject) {
  const Problem& problem = subject.problem();
  const auto relabel = [&](int first, Case& swapped) {
    relabel_contraction(problem, first, swapped);
  };
  if (problem.find("valid") == nullptr) {
    return all_of({kronecker(subject), relabelling(subject, relabel)});
  }
  // Padding another axis adds lines, which a kernel per line has no entries for.
  const int64_t axis = problem.input("kernel").rank() == 3
                           ? problem.params.integer("axis")
                           : subject.draw("axis", problem.dim("rank"));
  return all_of(
      {unaffected_by(subject, conceal_absent(subject), "masked-lattice", Demand::all_exact),
       padding(subject, axis), masked_softmax(subject), relabelling(subject, relabel)});
}

}  // namespace attncheck
