// Helpers for tests only.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <utility>

#include "core/testing.h"
#include "reference/gpu/device.h"
#include "reference/gpu/venue.h"

namespace attncheck::testing {

// The GPU if there is one.
inline std::shared_ptr<reference::gpu::Device> oracle_device() {
  static const auto device = [] {
    const bool is_required = std::getenv("ATTNCHECK_REQUIRE_GPU") != nullptr;
    auto found = reference::gpu::choose_venue(is_required ? "gpu" : "auto", 0).device;
    found = found ? found : reference::gpu::open_imitation();
    std::cout << "GPU oracle on: " << found->name() << "\n";
    return found;
  }();
  return device;
}

// Passes everything on to that device. Tests override what they want to watch or to break.
class RelayDevice : public reference::gpu::Device {
 public:
  std::string name() const override { return inner_->name(); }
  std::shared_ptr<std::byte> allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  int64_t scratch_bytes() override { return inner_->scratch_bytes(); }
  void clear(std::byte* memory, int64_t bytes) override { inner_->clear(memory, bytes); }
  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    inner_->upload(to, from, bytes);
  }
  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    inner_->download(to, from, bytes);
  }
  void launch(const reference::gpu::Operation& operation) override { inner_->launch(operation); }
  bool is_usable() override { return inner_->is_usable(); }

 private:
  std::shared_ptr<Device> inner_ = oracle_device();
};

struct AttentionSizes {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t key_heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t d = 16;
  int64_t dv = 16;
};

inline Case attention_case(DType dtype, const AttentionSizes& n, const std::string& params = "{}") {
  return {"softmax",
          Params::parse(params),
          {{"q", noise(dtype, {n.batch, n.heads, n.queries, n.d}, 1)},
           {"k", noise(dtype, {n.batch, n.key_heads, n.keys, n.d}, 2)},
           {"v", noise(dtype, {n.batch, n.key_heads, n.keys, n.dv}, 3)}}};
}

inline Case with_grad_out(Case given) {
  const TensorSpec out = validate(given).output_spec("out");
  given.inputs[kGradOut] = noise(out.dtype, out.shape, 4);
  return given;
}

}  // namespace attncheck::testing
