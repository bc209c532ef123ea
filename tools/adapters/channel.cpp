#include "tools/adapters/channel.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <system_error>

namespace attncheck::adapters {
namespace {

// The header of the largest layer takes some kilobytes, and the payload a few of the largest
// tensors. More than this is text that a kernel wrote to the wrong descriptor.
constexpr uint64_t kMaxHeaderBytes = uint64_t{1} << 24;
constexpr uint64_t kMaxPayloadBytes = uint64_t{1} << 38;

using Sizes = std::array<uint64_t, 2>;

// `step` moves some bytes from an offset on, with the given flags.
template <class Step>
void transfer(size_t size, short events, const Wait& wait, Step step) {
  for (size_t done = 0; done < size;) {
    const ssize_t moved = step(done, MSG_NOSIGNAL | (wait ? MSG_DONTWAIT : 0));
    if (moved > 0) {
      done += moved;
    } else if (moved < 0 && errno == EAGAIN && wait) {
      wait(events);
    } else if (moved == 0 || errno != EINTR) {
      throw ChannelClosed("it closed its connection to attncheck");
    }
  }
}

void send_all(int socket, const void* data, size_t size, const Wait& wait) {
  transfer(size, POLLOUT, wait, [&](size_t done, int flags) {
    return send(socket, static_cast<const char*>(data) + done, size - done, flags);
  });
}

void receive_all(int socket, void* data, size_t size, const Wait& wait) {
  transfer(size, POLLIN, wait, [&](size_t done, int flags) {
    return recv(socket, static_cast<char*>(data) + done, size - done, flags);
  });
}

}  // namespace

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot open a descriptor");
  }
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) {
    close(number_);
  }
}

std::pair<Descriptor, Descriptor> socket_pair() {
  int ends[2] = {-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

size_t next_shift() {
  // What DLPack promises, and cudaMalloc gives.
  constexpr size_t kStep = 256;
  static std::atomic<size_t> shifts = 0;
  return kStep * shifts++ % kMostShift;
}

Pages::Pages(size_t size) : size_(size) {
  if (size == 0) {
    return;
  }
  const size_t mapped = size + kMostShift;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    throw std::bad_alloc();
  }
  // Faults on small pages would cost more than sending the bytes does.
  constexpr size_t kHugePage = size_t{1} << 21;
  if (size >= kHugePage) {
    madvise(start, mapped, MADV_HUGEPAGE);
  }
  start_.reset(static_cast<std::byte*>(start) + next_shift(),
               [start, mapped](std::byte* /*first*/) { munmap(start, mapped); });
}

void send_message(int socket, const std::string& header, std::span<const std::byte> payload,
                  const Wait& wait) {
  const Sizes sizes = {header.size(), payload.size()};
  const std::string start =
      std::string(reinterpret_cast<const char*>(sizes.data()), sizeof(sizes)) + header;
  send_all(socket, start.data(), start.size(), wait);
  send_all(socket, payload.data(), payload.size(), wait);
}

Message receive_message(int socket, const Wait& wait) {
  Sizes sizes = {};
  receive_all(socket, sizes.data(), sizeof(sizes), wait);
  if (sizes[0] > kMaxHeaderBytes || sizes[1] > kMaxPayloadBytes) {
    throw ChannelClosed("it wrote into its connection to attncheck");
  }
  Message message{std::string(sizes[0], '\0'), Pages(sizes[1])};
  receive_all(socket, message.header.data(), sizes[0], wait);
  receive_all(socket, message.payload.data(), sizes[1], wait);
  return message;
}

}  // namespace attncheck::adapters
