#include "core/implementation.h"

namespace attncheck {
namespace {

class TableImplementation final : public Implementation {
 public:
  TableImplementation(Traits traits, KernelTable kernels)
      : Implementation(std::move(traits)), kernels_(std::move(kernels)) {}

  RunResult run(const Problem& problem, const TensorMap& outputs) const override {
    const auto kernel = kernels_.find(problem.variant->name);
    if (kernel == kernels_.end()) {
      return {RunResult::Status::unsupported, "it does not implement " + problem.variant->name};
    }
    try {
      kernel->second(problem, outputs);
    } catch (const Unsupported& skip) {
      return {RunResult::Status::unsupported, skip.what()};
    } catch (const std::exception& error) {
      return {RunResult::Status::failed, error.what()};
    }
    return {};
  }

 private:
  KernelTable kernels_;
};

}  // namespace

ImplementationPtr make_implementation(Traits traits, KernelTable kernels) {
  traits.variants.clear();
  for (const auto& [variant, kernel] : kernels) {
    traits.variants.push_back(variant);
  }
  return std::make_shared<TableImplementation>(std::move(traits), std::move(kernels));
}

}  // namespace attncheck
