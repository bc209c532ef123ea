#include "optimized/cuda/one_context.h"

#include "core/cuda_errors.h"

namespace attncheck::cuda {
namespace {

class InOneContext final : public Implementation {
 public:
  InOneContext(ImplementationPtr kernels, std::shared_ptr<Context> context)
      : Implementation(kernels->traits()),
        kernels_(std::move(kernels)),
        context_(std::move(context)) {}

  RunResult run(const Problem& problem, const TensorMap& outputs) const override {
    const std::lock_guard lock(context_->in_use);
    if (context_->why_lost) {
      return {RunResult::Status::unsupported, *context_->why_lost};
    }
    RunResult result = kernels_->run(problem, outputs);
    if (result.kind == kBrokenContext) {
      context_->why_lost = "an earlier case broke the CUDA context of this process";
    } else if (result.kind == kHang) {
      context_->why_lost = "an earlier case still occupies the GPU";
    }
    return result;
  }

 private:
  ImplementationPtr kernels_;
  std::shared_ptr<Context> context_;
};

}  // namespace

ImplementationPtr in_one_context(ImplementationPtr kernels, std::shared_ptr<Context> context) {
  return std::make_shared<InOneContext>(std::move(kernels), std::move(context));
}

}  // namespace attncheck::cuda
