// The cases of production size that `attncheck bench` times.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/case.h"

namespace attncheck {

struct Workload {
  std::string name;
  std::string variant;
  // Seeded Gaussian inputs, with weights scaled to keep the activations near 1.
  std::function<Case()> make;
};

const std::vector<Workload>& all_workloads();

}  // namespace attncheck
