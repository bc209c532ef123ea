#include "tools/adapters/connection.h"

#include <poll.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "tools/adapters/time_limits.h"

namespace attncheck::adapters {
namespace {

// Python with PyTorch takes about a second to exit.
constexpr double kSecondsToExit = 5;

DType type_named(const std::string& name) {
  for (int type = 0; type <= static_cast<int>(DType::e5m2fnuz); ++type) {
    if (name_of(static_cast<DType>(type)) == name) {
      return static_cast<DType>(type);
    }
  }
  refuse("unknown dtype {}", name);
}

}  // namespace

Connection::Connection(Launch launch, const Janitor& janitor, const std::atomic<bool>* interrupted)
    : interrupted_(interrupted) {
  auto [ours, theirs] = socket_pair();
  launch.descriptors.insert(launch.descriptors.begin(), theirs.number());
  child_.emplace(launch, janitor);
  socket_ = std::move(ours);
}

Connection::Connection(Descriptor socket, const std::atomic<bool>* interrupted)
    : socket_(std::move(socket)), interrupted_(interrupted) {}

Message Connection::ask(const std::string& header, const Pages& payload, double seconds) {
  const Stopwatch stopwatch;
  const Wait wait = [&](short events) {
    pollfd watched = {socket_.number(), events, 0};
    while (
        !(child_ ? child_->poll(watched.fd, events) : poll(&watched, 1, kPollMilliseconds) > 0)) {
      if (interrupted_ != nullptr && *interrupted_) {
        throw WorkerLost{WorkerLost::Cause::interrupted};
      }
      // A process that it forked may keep the socket open.
      if (child_ && child_->ending() && poll(&watched, 1, 0) == 0) {
        throw ChannelClosed("it ended");
      }
      if (stopwatch.seconds() > seconds) {
        throw WorkerLost{WorkerLost::Cause::timed_out};
      }
    }
  };
  try {
    send_message(socket_.number(), header, payload.bytes(), wait);
    return receive_message(socket_.number(), wait);
  } catch (const ChannelClosed& closed) {
    const auto ending = child_ ? child_->ending_within(kSecondsToExit) : std::nullopt;
    throw WorkerLost{WorkerLost::Cause::ended, ending ? ending->describe() : closed.what()};
  }
}

void Connection::close() {
  socket_ = Descriptor();
  if (child_) {
    child_->ending_within(kSecondsToExit);
  }
}

void Connection::echo() {
  if (child_) {
    child_->take_output();
    child_->echo();
  }
}

TensorMap tensors_in(const nlohmann::json& entries, const Pages& payload) {
  TensorMap tensors;
  for (const nlohmann::json& entry : entries) {
    const Shape shape = entry.at("shape");
    const DType dtype = type_named(entry.at("dtype"));
    const size_t begin = entry.at("begin");
    const size_t bytes = element_count(shape) * byte_size(dtype);
    if (begin > payload.size() || bytes > payload.size() - begin) {
      refuse("a tensor lies outside the reply");
    }
    tensors[entry.at("name").get<std::string>()] =
        Tensor(dtype, shape, row_major_strides(shape), payload.data() + begin,
               std::make_shared<Pages>(payload));
  }
  return tensors;
}

}  // namespace attncheck::adapters
