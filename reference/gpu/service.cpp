#include "reference/gpu/service.h"

#include <utility>

#include "reference/gpu/oracle.h"

namespace attncheck::reference::gpu {

Service::Service(Venue venue) : venue_(std::move(venue)) {
  if (!venue_.obstacle.empty()) {
    setback_ = venue_.obstacle;
  }
}

Delegate Service::delegate() {
  if (!venue_.device) {
    return {};
  }
  return
      [this](const Problem& problem, const Contract& contract) { return serve(problem, contract); };
}

std::optional<std::string> Service::setback() const {
  const std::lock_guard lock(mutex_);
  return setback_;
}

std::optional<Delegated> Service::serve(const Problem& problem, const Contract& contract) {
  if (setback()) {
    return std::nullopt;
  }
  std::optional<Delegated> served;
  const auto stopped =
      attempt(venue_, [&] { served = Oracle(problem, venue_).download(contract); });
  if (stopped && stopped->is_failure) {
    const std::lock_guard lock(mutex_);
    setback_ = setback_.value_or(stopped->reason);
  }
  return served;
}

}  // namespace attncheck::reference::gpu
