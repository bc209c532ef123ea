#include "reference/expectation.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/weighting.h"
#include "reference/budgets/error_model.h"
#include "reference/empty_rows.h"
#include "reference/ensemble.h"
#include "reference/evaluate.h"
#include "reference/flushed_inputs.h"
#include "reference/quantized/extents.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

// A verdict holds about 100 bytes per output element, so this is 13 GB.
constexpr int64_t kMaxJudgedElements = int64_t{1} << 27;
// A verdict bit for bit holds about four copies of each output, so this is 9 GB for one in 16 bits.
constexpr int64_t kMaxExactElements = int64_t{1} << 30;

constexpr const char* kTiledF32 = "tiled f32";

Entry::Budget closed_form_for(const Problem& problem) {
  const Entry& entry = entry_for(problem.variant->name);
  return problem.has_gradients() ? entry.of_gradients : entry.closed_form;
}

Allowances no_allowances(const Problem& problem) {
  Allowances none;
  for (const TensorSpec& spec : problem.output_specs) {
    const std::vector<double> zeros(element_count(spec.shape));
    none.outputs[spec.name] = {.budget = zeros, .sigma = zeros, .magnitude = zeros};
  }
  return none;
}

}  // namespace

void require_judgeable(const Problem& problem) {
  const int64_t most = problem.variant->is_exact ? kMaxExactElements : kMaxJudgedElements;
  for (const TensorSpec& spec : problem.output_specs) {
    if (element_count(spec.shape) > most) {
      refuse(
          "output '{}' {} is past the limit of {} elements that are judged at once; judge part "
          "of it with --rows or --heads",
          spec.name, to_string(spec.shape), most);
    }
  }
}

Expectation::Expectation(Problem problem, double digits50_work,
                         std::shared_ptr<const Copies> copies)
    : problem_(std::move(problem)), digits50_work_(digits50_work), copies_(std::move(copies)) {
  require_judgeable(problem_);
  if (copies_ && copies_->answers_are_copies()) {
    originals_ = std::make_shared<Expectation>(copies_->originals(), digits50_work);
  } else if (is_packed(problem_)) {
    sequences_ = sequences_of(problem_);
    for (const Sequence& sequence : sequences_) {
      parts_.emplace_back(sequence.problem, wants_digits50() ? INFINITY : 0);
    }
  } else if (problem_.has_gradients()) {
    forward_ = std::make_shared<Expectation>(problem_.forward(), wants_digits50() ? INFINITY : 0);
  }
}

void Expectation::delegate_to(const Delegate& delegate) {
  if (originals_) {
    originals_->delegate_to(delegate);
  } else if (delegate && !problem_.variant->is_exact && !wants_digits50()) {
    delegate_ = delegate;
  }
}

void Expectation::evaluate_by_sequence() {
  std::vector<TensorMap> outputs;
  oracle_ = "50 digits";
  for (Expectation& part : parts_) {
    outputs.push_back(part.outputs());
    // An empty sequence costs nothing, so it always gets 50 digits.
    oracle_ = part.wants_digits50() ? oracle_ : part.oracle();
  }
  outputs_ = join_outputs(problem_, sequences_, outputs);
}

Allowances Expectation::allowances_by_sequence(const Contract& contract,
                                               const InputExtents& extents) {
  std::vector<const Allowances*> allowances;
  allowances.reserve(parts_.size());
  for (Expectation& part : parts_) {
    allowances.push_back(&part.allowances(contract, extents));
  }
  return join_allowances(problem_, sequences_, allowances);
}

bool Expectation::wants_digits50() const {
  // The way back has two products for each one on the way there.
  const double passes = problem_.has_gradients() ? 4 : 1;
  return passes * entry_for(problem_.variant->name).work(problem_) <= digits50_work_;
}

void Expectation::evaluate(TensorMap tiled, bool is_floor) {
  // Answers that came with floors are too coarse for any other budget.
  if (!oracle_.empty() && (oracle_ != kTiledF32 || is_floor || tiled.empty())) {
    return;
  }
  if (wants_digits50()) {
    outputs_ = forward_ ? differentiate_digits50(problem_) : evaluate_digits50(problem_);
    oracle_ = "50 digits";
  } else if (problem_.storage == DType::f64) {
    outputs_ = forward_ ? differentiate_extended(problem_) : evaluate_extended(problem_);
    oracle_ = "long double";
  } else if (!tiled.empty()) {
    outputs_ = std::move(tiled);
    oracle_ = is_floor ? kTiledF32 : "tiled f64";
  } else {
    outputs_ = forward_ ? differentiate_f64(problem_) : evaluate_f64(problem_);
    oracle_ = "f64";
  }
  if (forward_) {
    outputs_.insert(forward_->outputs().begin(), forward_->outputs().end());
  }
}

const TensorMap& Expectation::outputs() {
  if (oracle_.empty() && originals_) {
    outputs_ = copies_->whole_outputs(originals_->outputs());
    oracle_ = originals_->oracle();
  }
  if (oracle_.empty() && is_packed(problem_)) {
    evaluate_by_sequence();
  }
  if (oracle_.empty() && closed_form_for(problem_) != nullptr && !wants_digits50() &&
      problem_.storage != DType::f64) {
    allowances(Contract::strict());
  }
  evaluate({});
  return outputs_;
}

const TensorMap& Expectation::exact_outputs() {
  if (exact_outputs_.empty()) {
    exact_outputs_ = evaluate_exact(problem_);
  }
  return exact_outputs_;
}

const Allowances& Expectation::allowances(const Contract& contract) {
  return allowances(contract, InputExtents(problem_));
}

const Allowances* Expectation::known_allowances(const Precision& precision) const {
  for (const auto& [known, result] : allowances_) {
    if (known == precision) {
      return &result;
    }
  }
  return nullptr;
}

void Expectation::prepare(const Contract& first, const Contract& second) {
  const std::vector precisions = {first.for_storage(problem_.storage),
                                  second.for_storage(problem_.storage)};
  const auto closed_forms = entry_for(problem_.variant->name).closed_forms;
  const bool is_left_to_others = originals_ || forward_ || delegate_ || is_packed(problem_);
  if (closed_forms == nullptr || is_left_to_others || precisions[0] == precisions[1] ||
      known_allowances(precisions[0]) != nullptr || known_allowances(precisions[1]) != nullptr) {
    return;
  }
  const InputExtents extents(problem_);
  std::vector<ClosedForm> forms = closed_forms(problem_, precisions);
  for (size_t i = 0; i < forms.size(); ++i) {
    Allowances own = completed(std::move(forms[i]), precisions[i], extents);
    free_empty_rows(problem_, outputs_, own);
    allowances_.emplace_back(precisions[i], std::move(own));
  }
}

const Allowances& Expectation::allowances(const Contract& contract, const InputExtents& extents) {
  const Precision precision = contract.for_storage(problem_.storage);
  if (const Allowances* known = known_allowances(precision)) {
    return *known;
  }
  if (problem_.variant->is_exact) {
    return allowances_.emplace_back(precision, no_allowances(problem_)).second;
  }
  if (originals_) {
    Allowances whole = copies_->whole_allowances(originals_->allowances(contract));
    return allowances_.emplace_back(precision, std::move(whole)).second;
  }
  if (auto delegated = delegate_ ? delegate_(problem_, contract) : std::nullopt) {
    if (oracle_.empty()) {
      outputs_ = std::move(delegated->outputs);
      oracle_ = delegated->oracle;
    }
    return allowances_.emplace_back(precision, std::move(delegated->allowances)).second;
  }
  if (is_packed(problem_)) {
    return allowances_.emplace_back(precision, allowances_by_sequence(contract, extents)).second;
  }
  Allowances own = own_allowances(precision, extents);
  if (forward_) {
    const Allowances& others = forward_->allowances(contract, extents);
    own.outputs.insert(others.outputs.begin(), others.outputs.end());
    own.out_of_range = others.out_of_range ? others.out_of_range : own.out_of_range;
  }
  free_empty_rows(problem_, outputs_, own);
  return allowances_.emplace_back(precision, std::move(own)).second;
}

Allowances Expectation::own_allowances(const Precision& precision, const InputExtents& extents) {
  const auto closed_form = closed_form_for(problem_);
  if (closed_form == nullptr) {
    return ensemble_budget(problem_, precision);
  }
  const auto budget = wants_floors_ ? entry_for(problem_.variant->name).floor : closed_form;
  return completed(budget(problem_, precision), precision, extents);
}

Allowances Expectation::completed(ClosedForm form, const Precision& precision,
                                  const InputExtents& extents) {
  has_floors_ = has_floors_ || form.is_floor;
  evaluate(std::move(form.values), form.is_floor);
  const auto add_quantization = entry_for(problem_.variant->name).add_quantization;
  if (precision.quantization.any() && add_quantization != nullptr) {
    add_quantization(problem_, precision, extents, form.allowances);
  }
  add_output_rounding(problem_, precision, outputs_, form.allowances);
  if (precision.flushes_f16) {
    allow_for_flushed_inputs(problem_, outputs_, form.allowances);
  }
  return std::move(form.allowances);
}

bool Expectation::take_floors() {
  const Entry& entry = entry_for(problem_.variant->name);
  if (entry.floor != nullptr && !problem_.has_gradients() && entry.gains_from_floors(problem_)) {
    wants_floors_ = true;
    allowances(Contract::strict());
    wants_floors_ = false;
  }
  return has_floors_;
}

void Expectation::drop_floors() {
  if (!std::exchange(has_floors_, false)) {
    return;
  }
  if (oracle_ == kTiledF32) {
    oracle_.clear();
  }
  const Precision strict = Contract::strict().for_storage(problem_.storage);
  allowances_.remove_if([&](const auto& known) { return known.first == strict; });
}

const std::string& Expectation::oracle() {
  static const std::string kExact = "exact copy";
  if (problem_.variant->is_exact) {
    return kExact;
  }
  outputs();
  return oracle_;
}

std::string Expectation::budget_kind() const {
  if (problem_.variant->is_exact) {
    return "bit for bit";
  }
  return closed_form_for(problem_) != nullptr ? entry_for(problem_.variant->name).kind : "ensemble";
}

ImplementationPtr reference_implementation() {
  KernelTable kernels;
  for (const std::string& variant : variant_names()) {
    kernels[variant] = [](const Problem& problem, const TensorMap& outputs) {
      Expectation expectation(problem);
      const bool is_exact = problem.variant->is_exact;
      for (const auto& [name, values] :
           is_exact ? expectation.exact_outputs() : expectation.outputs()) {
        outputs.at(name).copy_from(values);
      }
    };
  }
  // Any pattern would be right, so it draws none.
  Names specialties = specialty_names();
  std::erase(specialties, kDropoutSeed);
  return make_implementation({.name = "reference",
                              .summary = "the oracle: each formula in 50 digits, or wider than the "
                                         "candidate where that is too slow",
                              .contract = Contract::strict(),
                              .asks_for = specialties},
                             kernels, kernels);
}

}  // namespace attncheck::reference
