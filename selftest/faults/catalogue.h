// Kernels with one planted fault each, which the gate must fail, and correct kernels that round in
// different ways, which it must pass. They share no code with the reference or the real kernels.
#pragma once

#include <string>
#include <vector>

#include "core/implementation.h"

namespace attncheck {

struct FaultyKernel {
  std::string name;
  std::string kind;
  std::string description;
  std::string variant;
  std::vector<DType> dtypes;         // the storage types in which it is a fault
  Names required;                    // the optional promises to --require for it to count
  ImplementationPtr implementation;  // its traits hold the contract that it claims
};

// Some of these change their inputs, or write one element past the end of `out`.
const std::vector<FaultyKernel>& faulty_kernels();

// Each meets the contract in its traits, and keeps the optional promises if they say so.
const std::vector<ImplementationPtr>& control_kernels();

}  // namespace attncheck
