// The right answer to one problem and what each contract allows, worked out on first use.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "core/contract.h"
#include "core/implementation.h"
#include "core/problem.h"
#include "reference/allowance.h"
#include "reference/copies.h"
#include "reference/sequences.h"

namespace attncheck::reference {

class InputExtents;
struct ClosedForm;

// Multiply-adds, at about 140 ns each in 50 digits: half a second for answers that are handed out,
// and three milliseconds for a verdict, whose budgets count the error of a cheaper oracle.
inline constexpr double kDigits50WorkForAnswers = 4e6;
inline constexpr double kDigits50WorkInVerdict = 2e4;

// Refuses a problem whose verdict would not fit in memory.
void require_judgeable(const Problem& problem);

// Answers and finished budgets from another oracle, such as the GPU's.
struct Delegated {
  std::string oracle;
  TensorMap outputs;
  Allowances allowances;
};

// It gives nothing for a problem that it leaves to the CPU.
using Delegate = std::function<std::optional<Delegated>(const Problem&, const Contract&)>;

class Expectation {
 public:
  // Uses 50 digits up to that much work. Beyond it, f64 for narrower types and long double for f64.
  // If the problem is the whole case of `copies`, only their originals are worked out.
  explicit Expectation(Problem problem, double digits50_work = kDigits50WorkForAnswers,
                       std::shared_ptr<const Copies> copies = {});

  const Problem& problem() const { return problem_; }

  // From now on it is asked first, unless the problem is small enough for 50 digits.
  void delegate_to(const Delegate& delegate);

  // As contiguous f64 tensors.
  const TensorMap& outputs();
  // Of an exact variant, in their own types.
  const TensorMap& exact_outputs();
  const Allowances& allowances(const Contract& contract);
  // Works out the allowances of both now, if that is quicker than one by one.
  void prepare(const Contract& first, const Contract& second);

  // Makes the budgets and expected errors of `strict` *floors*, if that is much quicker: lower
  // bounds, with answers from f32. A result that passes them is right. Any other verdict has to be
  // made again without them. Returns whether they are floors.
  bool take_floors();
  // Forgets them, with the answers that came with them.
  void drop_floors();

  // "50 digits", "long double", "f64", "tiled f64", "tiled f32" or "exact copy"
  const std::string& oracle();
  // "closed form", "propagated variance", "ensemble" or "bit for bit"
  std::string budget_kind() const;

 private:
  void evaluate(TensorMap tiled, bool is_floor = false);
  bool wants_digits50() const;
  // `extents` are those of the whole call, of which this may be one sequence.
  const Allowances& allowances(const Contract& contract, const InputExtents& extents);
  // Of the gradients alone, if the problem has them.
  Allowances own_allowances(const Precision& precision, const InputExtents& extents);
  Allowances completed(ClosedForm form, const Precision& precision, const InputExtents& extents);
  const Allowances* known_allowances(const Precision& precision) const;
  void evaluate_by_sequence();
  Allowances allowances_by_sequence(const Contract& contract, const InputExtents& extents);

  Problem problem_;
  double digits50_work_;
  Delegate delegate_;
  bool wants_floors_ = false;
  bool has_floors_ = false;
  std::string oracle_;
  TensorMap outputs_;
  TensorMap exact_outputs_;
  std::list<std::pair<Precision, Allowances>> allowances_;
  // Of a problem with gradients: everything else.
  std::shared_ptr<Expectation> forward_;
  // Of a packed problem.
  std::vector<Sequence> sequences_;
  std::vector<Expectation> parts_;
  // Of a problem that is made of copies.
  std::shared_ptr<const Copies> copies_;
  std::shared_ptr<Expectation> originals_;
};

// The oracle as an implementation, which rounds to the outputs that it is handed.
ImplementationPtr reference_implementation();

}  // namespace attncheck::reference
