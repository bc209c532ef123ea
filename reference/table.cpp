#include "reference/table.h"

#include <map>

namespace attncheck::reference {
namespace {

// At 50 digits, exp, tanh or sin costs about as much as this many multiply-adds.
constexpr double kFunction = 80;

double size_of(const Problem& problem, const char* dim) {
  return problem.dims.contains(dim) ? static_cast<double>(problem.dim(dim)) : 0;
}

double elements(const Problem& problem, const char* input) {
  return static_cast<double>(problem.input(input).size());
}

double softmax_work(const Problem& problem) {
  const double queries = elements(problem, "q") / size_of(problem, "D");
  const double per_key = size_of(problem, "D") + size_of(problem, "Dv") + kFunction;
  return queries * size_of(problem, "Lk") * per_key;
}

double linear_work(const Problem& problem) {
  return elements(problem, "q") * (3 * size_of(problem, "Dv") + kFunction);
}

double gated_delta_work(const Problem& problem) {
  const double gates = problem.find("log_decay") ? elements(problem, "log_decay") : 0;
  const double passes = elements(problem, "q") + 4 * elements(problem, "k");
  return passes * size_of(problem, "Dv") + gates * kFunction;
}

double rope_work(const Problem& problem) {
  return elements(problem, "x") * kFunction;
}

double axial_contract_work(const Problem& problem) {
  return elements(problem, "x") * static_cast<double>(problem.input("kernel").dim(-1));
}

// Each row of x meets each weight once, and in attention each key.
double layer_work(const Problem& problem) {
  double weights = 0;
  for (const TensorSpec& spec : problem.input_specs) {
    weights += spec.role == TensorRole::weight ? static_cast<double>(element_count(spec.shape)) : 0;
  }
  const double channels = size_of(problem, "C");
  const double keys = size_of(problem, "P+L") + size_of(problem, "T");
  const double attention = keys * (4 * channels + size_of(problem, "H") * kFunction);
  const double levels = size_of(problem, "N") * channels * (3 * size_of(problem, "D") + kFunction);
  // The factor 4 allows for the functions that go with each weight in a small layer.
  return elements(problem, "x") / channels * (4 * weights + attention + levels + kFunction);
}

}  // namespace

const Entry& entry_for(std::string_view variant) {
  static const std::map<std::string_view, Entry> kEntries = {
      {"softmax",
       {.work = softmax_work,
        .closed_form = softmax_budget,
        .of_gradients = softmax_gradient_budget}},
      {"linear",
       {.work = linear_work, .closed_form = linear_budget, .of_gradients = linear_gradient_budget}},
      {"gated_delta", {gated_delta_work, gated_delta_budget, "propagated variance"}},
      {"rope", {rope_work, rope_budget}},
      {"axial_contract", {axial_contract_work, axial_contract_budget}},
      {"rmsnorm", {layer_work}},
      {"swiglu", {layer_work}},
      {"fractal", {layer_work}},
      {"hybrid", {layer_work}},
      {"transformer_layer", {layer_work}},
      {"axial", {layer_work}},
  };
  return kEntries.at(variant);
}

}  // namespace attncheck::reference
