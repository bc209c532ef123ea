// Messages between the program and a worker, over a socket. Each is the sizes of its two parts as
// 64-bit integers, a JSON header, and a payload of tensors.
// The program sends a set-up and gets a greeting, then sends one request for each call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace attncheck::adapters {

inline constexpr int kProtocol = 1;
// Where a worker finds its socket.
inline constexpr int kWorkerSocket = 3;

// Closes a file descriptor when it goes.
class Descriptor {
 public:
  Descriptor() = default;
  // Throws for -1, with the text of errno.
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_ = -1;
};

std::pair<Descriptor, Descriptor> socket_pair();

// Blocks start this much further in at most. See next_shift.
inline constexpr size_t kMostShift = size_t{1} << 20;

// An allocator hands the same address out again and again. Starting each block this far in gives a
// call the address of none of the 4,096 before it, so a failure outside `reuse` replays by itself.
size_t next_shift();

// Pages of their own, so that a kernel that strays far from its tensors does not reach the heap.
class Pages {
 public:
  explicit Pages(size_t size = 0);

  std::byte* data() const { return start_.get(); }
  const std::shared_ptr<std::byte>& shared() const { return start_; }
  size_t size() const { return size_; }
  std::span<const std::byte> bytes() const { return {data(), size_}; }

 private:
  std::shared_ptr<std::byte> start_;
  size_t size_;
};

struct Message {
  std::string header;
  Pages payload;
};

// The other side has gone, or sent something that is no message.
class ChannelClosed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Called with POLLIN or POLLOUT when the socket is not ready. It may throw to give up.
using Wait = std::function<void(short events)>;

// Without `wait`, these block.
void send_message(int socket, const std::string& header, std::span<const std::byte> payload = {},
                  const Wait& wait = {});
Message receive_message(int socket, const Wait& wait = {});

}  // namespace attncheck::adapters
