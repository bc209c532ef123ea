#include "tools/adapters/call_memory.h"

#include <sys/mman.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>

namespace attncheck::adapters {
namespace {

// Only the pages that are touched exist. An offset that wraps in 32 bits stays inside the mapping,
// and so gives a wrong answer that can be shown, not a crash.
std::shared_ptr<std::byte> sparse_block(size_t size) {
  constexpr size_t kFront = (size_t{1} << 31) * sizeof(double);
  void* start = mmap(nullptr, kFront + size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw NoRoom("the system refuses the address space for offsets past 2^31");
  }
  madvise(start, kFront + size, MADV_NOHUGEPAGE);
  return {static_cast<std::byte*>(start) + kFront,
          [start, size](std::byte* /*first*/) { munmap(start, kFront + size); }};
}

}  // namespace

CallMemory::Block CallMemory::allocate(size_t size) const {
  return gpu_ != nullptr ? gpu_->allocate(size) : Pages(size).shared();
}

void CallMemory::copy_in(std::byte* to, const std::byte* from, size_t size) const {
  if (gpu_ != nullptr) {
    gpu_->upload(to, from, size);
  } else if (to != from) {
    std::memcpy(to, from, size);
  }
}

void CallMemory::copy_out(std::byte* to, const std::byte* from, size_t size,
                          CudaMemory::Order order) const {
  if (gpu_ != nullptr) {
    gpu_->download(to, from, size, order);
  } else if (to != from) {
    std::memcpy(to, from, size);
  }
}

void CallMemory::scatter(const nlohmann::json& slot, const Pages& payload) {
  Scattered far{.begin = slot.at("begin"), .pieces = slot.at("pieces"), .apart = slot.at("apart")};
  far.bytes = (slot.at("end").get<size_t>() - far.begin) / far.pieces;
  const size_t span = (far.pieces - 1) * far.apart + far.bytes;
  far.block = gpu_ != nullptr ? gpu_->allocate(span) : sparse_block(span);
  for (size_t i = 0; i < far.pieces; ++i) {
    copy_in(far.block.get() + i * far.apart, payload.data() + far.begin + i * far.bytes, far.bytes);
  }
  scattered_.push_back(far);
}

void CallMemory::load(const nlohmann::json& request, const Pages& payload) {
  block_.reset();
  scattered_.clear();
  const int64_t series = request.value("series", int64_t{0});
  if (std::exchange(series_, series) != series) {
    places_.clear();
  }
  if (series == 0) {
    block_ = gpu_ != nullptr ? allocate(payload.size()) : payload.shared();
  } else {
    Place& place = places_[request.at("place")];
    if (place.before.size() != payload.size()) {
      place = {allocate(payload.size()), Pages(payload.size())};
    }
    block_ = place.block;
  }
  copy_in(block_.get(), payload.data(), payload.size());
  for (const nlohmann::json& slot : request.at("inputs")) {
    if (slot.contains("apart")) {
      scatter(slot, payload);
    }
  }
  if (gpu_ != nullptr) {
    // A copy from pageable memory may return before it has arrived.
    gpu_->wait();
  }
  for (const auto& [number, place] : places_) {
    copy_out(place.before.data(), place.block.get(), place.before.size(), CudaMemory::Order::any);
  }
}

std::byte* CallMemory::address(const nlohmann::json& slot) const {
  const size_t begin = slot.at("begin");
  const auto far = std::ranges::find(scattered_, begin, &Scattered::begin);
  return far != scattered_.end() ? far->block.get() : block_.get() + begin;
}

void CallMemory::read(const Pages& into, CudaMemory::Order order) const {
  copy_out(into.data(), block_.get(), into.size(), order);
  for (const Scattered& far : scattered_) {
    for (size_t i = 0; i < far.pieces; ++i) {
      copy_out(into.data() + far.begin + i * far.bytes, far.block.get() + i * far.apart, far.bytes,
               order);
    }
  }
}

bool CallMemory::disturbed_earlier_call() const {
  return std::ranges::any_of(places_, [&](const auto& entry) {
    const Place& place = entry.second;
    if (place.block == block_) {
      return false;
    }
    const Pages now(place.before.size());
    copy_out(now.data(), place.block.get(), now.size(), CudaMemory::Order::any);
    return std::memcmp(now.data(), place.before.data(), now.size()) != 0;
  });
}

}  // namespace attncheck::adapters
