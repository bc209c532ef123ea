// A Device that runs the GPU's source on the CPU, thread by thread, and checks every access.
#include <cstring>
#include <iterator>
#include <new>

#include "core/parallel.h"
#include "reference/gpu/device.h"
#include "reference/gpu/kernels/backward.h"
#include "reference/gpu/kernels/forward.h"
#include "reference/gpu/kernels/inputs.h"
#include "reference/gpu/kernels/multiply.h"
#include "reference/gpu/kernels/scoring.h"

namespace attncheck::reference::gpu {
namespace {

template <class Arguments>
constexpr int kSharedBytes = 0;
template <class T>
constexpr int kSharedBytes<Multiply<T>> = sizeof(on_host::Slabs<T>);

template <class Arguments>
void run_grid(const Arguments& arguments) {
  using cuda::host::kSchedules;
  const int64_t blocks = arguments.blocks();
  for (int64_t block = 0; block < blocks; ++block) {
    stop_if_cancelled();
    // A missing barrier shows under one order of the warps or another.
    const auto schedule = kSchedules[(blocks + block) % std::ssize(kSchedules)];
    cuda::host::run_block({kBlockThreads, kSharedBytes<Arguments>, schedule},
                          [&] { on_host::run(arguments, block); });
  }
}

class Imitation final : public Device {
 public:
  explicit Imitation(int64_t scratch_bytes) : scratch_bytes_(scratch_bytes) {}

  std::string name() const override { return "imitated on the CPU"; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    const auto release = [](std::byte* data) { operator delete(data); };
    std::shared_ptr<std::byte> memory(static_cast<std::byte*>(operator new(bytes)), release);
    std::memset(memory.get(), cuda::host::kPoison, bytes);
    return memory;
  }

  int64_t scratch_bytes() override { return scratch_bytes_; }

  void clear(std::byte* memory, int64_t bytes) override { std::memset(memory, 0, bytes); }

  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    upload(to, from, bytes);
  }

  void launch(const Operation& operation) override {
    std::visit([](const auto& arguments) { run_grid(arguments); }, operation);
  }

  bool is_usable() override { return true; }

 private:
  int64_t scratch_bytes_;
};

}  // namespace

void fail_out_of_bounds(int64_t index, int64_t size) {
  cuda::host::fault("{}memory is accessed out of bounds, at element {} of {}", "", index, size);
}

std::shared_ptr<Device> open_imitation(int64_t scratch_bytes) {
  return std::make_shared<Imitation>(scratch_bytes);
}

}  // namespace attncheck::reference::gpu
