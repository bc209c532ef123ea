#include "properties/checks/rotation.h"

#include <fmt/core.h>

#include <algorithm>

#include "reference/rope_plan.h"

namespace attncheck {
namespace {

// For each row, its product with the row `step` further on in the same head, and how far rounding
// can move that.
struct Products {
  Tensor values;
  std::vector<double> tolerances;
};

Products row_products(const Tensor& rows, const reference::Allowance& allowance, int64_t step) {
  const std::vector<double> x = rows.values();
  const int64_t length = rows.dim(2);
  const int64_t width = rows.dim(3);
  std::vector<double> products(x.size() / width);
  std::vector<double> tolerances(products.size());
  for (int64_t row = 0; row < std::ssize(products); ++row) {
    const int64_t other = row - row % length + (row + step) % length;
    for (int64_t c = 0; c < width; ++c) {
      const int64_t a = row * width + c;
      const int64_t b = other * width + c;
      products[row] += x[a] * x[b];
      // The last term is for this sum's own rounding, in f64.
      tolerances[row] += (std::abs(x[a]) + slack(allowance, a)) * slack(allowance, b) +
                         std::abs(x[b]) * slack(allowance, a) +
                         std::abs(x[a] * x[b]) * static_cast<double>(width) * 0x1p-52;
    }
  }
  const Shape shape = {rows.dim(0), rows.dim(1), length};
  return {Tensor::from_values(DType::f64, shape, products), tolerances};
}

Case shifted_by(const Problem& problem, int64_t shift) {
  Case shifted = problem.to_case();
  if (const Tensor* positions = problem.find("positions")) {
    std::vector<double> values = positions->values();
    for (double& position : values) {
      position += static_cast<double>(shift);
    }
    shifted.inputs["positions"] = Tensor::from_values(DType::i64, positions->shape(), values);
  } else {
    const int64_t offset = problem.params.integer("position_offset") + shift;
    shifted.params = shifted.params.with_integer("position_offset", offset);
  }
  return shifted;
}

// x, with its rotated channels times the attention factor.
Tensor lengthened(const Problem& problem) {
  const Tensor x = problem.input("x").cast(DType::f64).clone();
  const Tensor rotated = x.slice(-1, 0, problem.params.integer("rotary_dim"));
  const double gain = problem.params.real("attention_factor");
  std::vector<double> values = rotated.values();
  std::ranges::transform(values, values.begin(), [&](double value) { return gain * value; });
  rotated.assign(values);
  return x;
}

// Those of longrope depend on the positions.
bool have_same_frequencies(const Problem& a, const Problem& b) {
  return std::ranges::equal(reference::frequencies_of(a), reference::frequencies_of(b), {},
                            &reference::Frequency::value, &reference::Frequency::value);
}

}  // namespace

Check rotation(Subject& subject) {
  // Rounded tables are no exact rotation, and may have no rows for later positions.
  if (subject.problem().find("cos") != nullptr) {
    return {};
  }
  const int64_t shift = 1 + subject.draw("shift", 1000);
  const auto shifted = Subject::derive(shifted_by(subject.problem(), shift));
  return [=](Trial& trial) {
    const Tensor& out = trial.outputs().at("out");
    const Products norms = row_products(out, trial.allowance(), 0);
    const Products before = row_products(lengthened(trial.problem()), trial.allowance(), 0);
    trial.expect_near(
        "the squared norm of row ", norms.values, before.values,
        [&](int64_t i) { return norms.tolerances[i]; }, "after rotating");

    if (!have_same_frequencies(trial.problem(), shifted->problem())) {
      return;
    }
    const std::string when = fmt::format("with every position {} later", shift);
    if (const auto got = trial.run(shifted->problem(), when)) {
      const Products first = row_products(out, trial.allowance(), 1);
      const Products second = row_products(got->at("out"), trial.allowance(*shifted), 1);
      const auto tolerance = [&](int64_t i) { return first.tolerances[i] + second.tolerances[i]; };
      trial.expect_near("the product with the next of row ", second.values, first.values, tolerance,
                        when);
    }
  };
}

}  // namespace attncheck
