#include "properties/generators/probe.h"

#include <utility>

namespace attncheck {

Probe Probe::from(Size size) const {
  Probe copy = *this;
  copy.smallest = size;
  return copy;
}

Probe Probe::up_to(Size size) const {
  Probe copy = *this;
  copy.largest = size;
  return copy;
}

Probe Probe::preferring(Preferences preferences) const {
  Probe copy = *this;
  copy.preferred = std::move(preferences);
  return copy;
}

Probe Probe::filling(std::any own) const {
  Probe copy = *this;
  copy.fills = std::move(own);
  return copy;
}

}  // namespace attncheck
