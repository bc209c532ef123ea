#include "tools/adapters/connection.h"

#include <poll.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace attncheck::adapters {
namespace {

// Python with PyTorch takes about a second to exit.
constexpr double kSecondsToExit = 5;
// For the calling process to interrupt its own function, and to say so.
constexpr double kSecondsToStop = 5;

// The headers that may travel during a call: from a Python worker, and to the calling process.
constexpr const char* kCompiling = R"({"compiling": true})";
constexpr const char* kStop = R"({"stop": true})";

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
  pid_ = child_->pid();
  socket_ = std::move(ours);
}

Connection::Connection(Descriptor socket, const std::atomic<bool>* interrupted)
    : socket_(std::move(socket)), interrupted_(interrupted) {}

bool Connection::wait_for(short events, Deadline& deadline) {
  pollfd watched = {socket_.number(), events, 0};
  while (!(child_ ? child_->poll(watched.fd, events) : poll(&watched, 1, kPollMilliseconds) > 0)) {
    if (interrupted_ != nullptr && *interrupted_) {
      throw WorkerLost{WorkerLost::Cause::interrupted};
    }
    // A process that it forked may keep the socket open.
    if (child_ && child_->ending() && poll(&watched, 1, 0) == 0) {
      throw ChannelClosed("it ended");
    }
    if (deadline.has_passed()) {
      return false;
    }
  }
  return true;
}

Message Connection::ask(const std::string& header, const Pages& payload, const Patience& patience) {
  Deadline deadline(patience, pid_);
  bool may_ask_to_stop = !child_;
  const Wait wait = [&](short events) {
    while (!wait_for(events, deadline)) {
      if (events != POLLIN || !std::exchange(may_ask_to_stop, false)) {
        throw WorkerLost{WorkerLost::Cause::timed_out};
      }
      send_message(socket_.number(), kStop);
      deadline = Deadline({kSecondsToStop}, 0);
    }
  };
  try {
    send_message(socket_.number(), header, payload.bytes(), wait);
    while (true) {
      Message message = receive_message(socket_.number(), wait);
      if (message.header != kCompiling) {
        return message;
      }
      deadline.note_compiling();
    }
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
