#include <algorithm>
#include <stdexcept>

#include "golden/designs/design.h"

namespace attncheck::golden {

void add_specialty(Family& family, const std::string& specialty, std::vector<Design> designs) {
  family.with_gradients.push_back(
      {designs.front().name, "a backward pass that ignores " + specialty});
  for (Design& design : designs) {
    design.specialty = specialty;
    family.designs.push_back(std::move(design));
  }
}

Family with_gradient_designs(Family family) {
  for (const Repeat& repeat : family.with_gradients) {
    const auto forward = std::ranges::find(family.designs, repeat.design, &Design::name);
    if (forward == family.designs.end()) {
      throw std::logic_error(family.variant + " has no design " + repeat.design);
    }
    Design design = *forward;
    design.name = "grad-" + repeat.design;
    design.exposes = "backward: " + repeat.exposes;
    design.gradients = true;
    family.designs.push_back(design);
  }
  return family;
}

}  // namespace attncheck::golden
