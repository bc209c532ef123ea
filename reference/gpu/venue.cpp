#include "reference/gpu/venue.h"

#include <utility>

#include "core/error.h"
#include "core/names.h"
#include "core/parallel.h"
#include "reference/gpu/device.h"

namespace attncheck::reference::gpu {

std::string Venue::oracle_name() const {
  return "GPU f64 (" + device->name() + ")";
}

Venue venue_on(std::shared_ptr<Device> device) {
  Mirrors mirrors(device);
  return {.device = std::move(device), .mirrors = std::move(mirrors)};
}

void require_known_oracle(std::string_view choice) {
  const Names choices = {"auto", "cpu", "gpu", "gpu-host"};
  if (!choice.empty() && !contains(choices, choice)) {
    refuse_unknown("oracle", choice, choices);
  }
}

std::optional<int> gpu_named(std::string_view device) {
  const size_t end = device.find_first_of(": ");
  // JAX says gpu.
  if (device.substr(0, end) != "cuda" && device.substr(0, end) != "gpu") {
    return std::nullopt;
  }
  const bool has_number = end != std::string_view::npos && device[end] == ':';
  return has_number ? parse_count(std::string(device.substr(end + 1))).value_or(0) : 0;
}

Venue choose_venue(std::string_view choice, std::optional<int> gpu) {
  require_known_oracle(choice);
  if (choice == "gpu-host") {
    return venue_on(open_imitation());
  }
  if (choice == "cpu" || (choice != "gpu" && !gpu)) {
    return {};
  }
  try {
    return venue_on(open_gpu(gpu.value_or(0)));
  } catch (const std::runtime_error& error) {
    if (choice == "gpu") {
      refuse("--oracle gpu: {}", error.what());
    }
    return {.obstacle = error.what()};
  }
}

std::optional<Setback> attempt(const Venue& venue, const std::function<void()>& work) {
  Device& device = *venue.device;
  std::unique_lock<std::mutex> reservation;
  try {
    if (venue.reserve) {
      reservation = venue.reserve();
    }
    if (!device.is_usable()) {
      return Setback{"an earlier error has left the GPU unusable", /*is_failure=*/true};
    }
    work();
    return std::nullopt;
  } catch (const Cancelled&) {
    throw;
  } catch (const NotCovered& gap) {
    return Setback{gap.what(), /*is_failure=*/false};
  } catch (const std::exception& error) {
    if (!device.is_usable()) {
      throw std::runtime_error(fmt::format(
          "the GPU became unusable while the GPU oracle ran ({}). Run again with --oracle cpu",
          error.what()));
    }
    return Setback{fmt::format("the GPU oracle failed: {}", error.what()), /*is_failure=*/true};
  }
}

}  // namespace attncheck::reference::gpu
