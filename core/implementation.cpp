#include "core/implementation.h"

#include "core/parallel.h"

namespace attncheck {
namespace {

class TableImplementation final : public Implementation {
 public:
  TableImplementation(Traits traits, KernelTable kernels, KernelTable with_gradients)
      : Implementation(std::move(traits)),
        kernels_(std::move(kernels)),
        with_gradients_(std::move(with_gradients)) {}

  RunResult run(const Problem& problem, const TensorMap& outputs) const override {
    const KernelTable& table = problem.has_gradients() ? with_gradients_ : kernels_;
    const auto kernel = table.find(problem.variant->name);
    if (kernel == table.end()) {
      const std::string what = problem.has_gradients() ? "the gradients of " : "";
      return {RunResult::Status::unsupported,
              "it does not implement " + what + problem.variant->name};
    }
    try {
      require_asked_for(traits(), problem);
      kernel->second(problem, outputs);
    } catch (const Unsupported& skip) {
      return {RunResult::Status::unsupported, skip.what()};
    } catch (const Cancelled&) {
      throw;
    } catch (const std::exception& error) {
      return {RunResult::Status::failed, error.what()};
    }
    return {};
  }

 private:
  KernelTable kernels_;
  KernelTable with_gradients_;
};

}  // namespace

void require_asked_for(const Traits& traits, const Problem& problem) {
  for (const Specialty& specialty : problem.variant->specialties) {
    const bool concerns_it =
        specialty.widens.empty() && (!specialty.is_of_storage || traits.takes_stored_types);
    if (concerns_it && specialty.is_in(problem) && !contains(traits.asks_for, specialty.name)) {
      throw Unsupported("it does not implement " + specialty.name);
    }
  }
}

ImplementationPtr make_implementation(Traits traits, KernelTable kernels,
                                      KernelTable with_gradients) {
  traits.variants.clear();
  for (const auto& [variant, kernel] : kernels) {
    traits.variants.push_back(variant);
  }
  traits.differentiates.clear();
  for (const auto& [variant, kernel] : with_gradients) {
    traits.differentiates.push_back(variant);
  }
  return std::make_shared<TableImplementation>(std::move(traits), std::move(kernels),
                                               std::move(with_gradients));
}

}  // namespace attncheck
