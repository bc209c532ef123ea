// Where a C kernel's tensors lie during a call: in the request itself, in memory that earlier calls
// of a series had, on sparse memory, or on a GPU.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <map>
#include <memory>
#include <vector>

#include "tools/adapters/channel.h"
#include "tools/adapters/cuda_memory.h"

namespace attncheck::adapters {

class CallMemory {
 public:
  // `gpu` is null for the host.
  explicit CallMemory(const CudaMemory* gpu) : gpu_(gpu) {}

  // Throws NoRoom if a spread tensor does not fit.
  void load(const nlohmann::json& request, const Pages& payload);
  std::byte* address(const nlohmann::json& slot) const;

  // The bytes as they are now, laid out as in the payload.
  void read(const Pages& into, CudaMemory::Order order = CudaMemory::Order::any) const;

  // Whether the last call wrote to the memory of another one in its series.
  bool disturbed_earlier_call() const;

 private:
  using Block = std::shared_ptr<std::byte>;

  // Pieces that follow each other in the payload, and lie far apart for the kernel.
  struct Scattered {
    Block block;
    size_t begin;
    size_t pieces;
    size_t bytes;  // of each
    size_t apart;
  };

  struct Place {
    Block block;
    Pages before;  // as the current call found it
  };

  Block allocate(size_t size) const;
  void scatter(const nlohmann::json& slot, const Pages& payload);
  void copy_in(std::byte* to, const std::byte* from, size_t size) const;
  void copy_out(std::byte* to, const std::byte* from, size_t size, CudaMemory::Order order) const;

  const CudaMemory* gpu_;
  Block block_;
  std::vector<Scattered> scattered_;
  int64_t series_ = 0;
  std::map<int, Place> places_;
};

}  // namespace attncheck::adapters
