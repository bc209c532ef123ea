// A Problem is the mathematics. A presentation is another set of tensors in which a kernel takes
// it, such as a paged cache. Only kernels and files see that form: validate() reads it back, and
// the problem remembers it, as does every case that is derived from the problem.
#pragma once

#include <string>
#include <vector>

#include "core/implementation.h"
#include "core/problem.h"

namespace attncheck {

// The tensors that state a presentation. A case or a kernel that has the first has chosen it.
using Spelling = Names;

class Presentation {
 public:
  virtual ~Presentation() = default;

  virtual const std::vector<Spelling>& spellings() const = 0;
  // The optional tensors of the plain form that it states in its own way.
  virtual const Names& replaces() const = 0;
  virtual const Names& dims() const = 0;

  // The plain case. Refuses one that is not valid in this form.
  virtual Case read(const Case& given) const = 0;
  // `given` as a kernel gets it. `plain` is what it was read as.
  virtual Problem describe(const Case& given, const Problem& plain) const = 0;
  // `plain` in this spelling, with as many as possible of the decisions that its example shows.
  virtual Problem present(const Problem& plain, const Spelling& spelling) const = 0;
};

// The form that a problem was read from.
struct Example {
  const Presentation* presentation;
  Spelling spelling;
  Problem presented;
  TensorMap plain_inputs;
};

// The first tensor of each spelling of each of its presentations.
Names presentation_markers(const Variant& variant);
// All tensors that only a presentation has.
Names presentation_tensors(const Variant& variant);
Names presentation_dims(const Variant& variant);

// The presentation and spelling that this tensor chooses. The first is null if there is none.
std::pair<const Presentation*, Spelling> chosen_by(const Variant& variant, std::string_view marker);

// The very case that it was read from, for a problem that has not been changed since.
const Problem& as_read(const Problem& problem);

// In the form that it, or the problem that it is derived from, was read from.
Problem as_presented(const Problem& problem);

// The same in a spelling that the implementation asks for. If it asks for none, the plain form.
Problem as_presented_to(const Traits& traits, const Problem& judged);

// The plain problem, which remembers its form only if the implementation would get that.
Problem as_known_to(const Traits& traits, Problem problem);

}  // namespace attncheck
