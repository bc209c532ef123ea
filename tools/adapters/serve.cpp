// The worker's side for a kernel written against attncheck.h. Users link this, so it needs nothing
// but the standard library at run time.
#include <attncheck.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <chrono>
#include <cmath>
#include <cstring>
#include <deque>
#include <filesystem>
#include <iterator>
#include <optional>
#include <sstream>

#include "core/cuda_errors.h"
#include "tools/adapters/call_memory.h"
#include "tools/adapters/library.h"
#include "tools/adapters/stragglers.h"

namespace attncheck::adapters {
namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

// As much as a report shows.
constexpr size_t kMessageBytes = 2000;
// glibc fills new memory with the complement of the low byte: all ones, a NaN in every type. So a
// kernel that reads scratch memory before writing it does not pass by luck.
constexpr int kPerturbWithNan = 0x100;

std::vector<std::string> words_in(const char* list) {
  std::istringstream stream(list != nullptr ? list : "");
  return {std::istream_iterator<std::string>(stream), {}};
}

DLDataType dlpack_type(const std::string& name) {
  static const std::map<std::string, DLDataType> types = {{"f64", {kDLFloat, 64, 1}},
                                                          {"f32", {kDLFloat, 32, 1}},
                                                          {"f16", {kDLFloat, 16, 1}},
                                                          {"bf16", {kDLBfloat, 16, 1}},
                                                          {"i64", {kDLInt, 64, 1}},
                                                          {"i32", {kDLInt, 32, 1}},
                                                          {"bool", {kDLUInt, 8, 1}},
                                                          {"u8", {kDLUInt, 8, 1}},
                                                          {"i8", {kDLInt, 8, 1}},
                                                          {"e4m3", {ATTNCHECK_E4M3, 8, 1}},
                                                          {"e5m2", {ATTNCHECK_E5M2, 8, 1}},
                                                          {"e4m3fnuz", {ATTNCHECK_E4M3FNUZ, 8, 1}},
                                                          {"e5m2fnuz", {ATTNCHECK_E5M2FNUZ, 8, 1}}};
  return types.at(name);
}

// Owns what an attncheck_call points to.
class Call {
 public:
  Call(const Json& request, const CallMemory& memory, DLDevice device, void* stream)
      : inputs_(tensors(request.at("inputs"), memory, device)),
        outputs_(tensors(request.at("outputs"), memory, device)) {
    add_params(request.at("params"), "");
    call_ = {.variant = keep(request.at("variant")),
             .inputs = inputs_.data(),
             .input_count = inputs_.size(),
             .outputs = outputs_.data(),
             .output_count = outputs_.size(),
             .params = params_.data(),
             .param_count = params_.size(),
             .stream = stream,
             .message = message_,
             .message_size = kMessageBytes};
  }

  const attncheck_call* get() const { return &call_; }
  std::string message() const { return message_; }

 private:
  const char* keep(const std::string& text) { return texts_.emplace_back(text).c_str(); }

  int64_t* keep_sizes(const Json& list) {
    std::vector<int64_t>& sizes = sizes_.emplace_back(list.get<std::vector<int64_t>>());
    // Not null even at rank 0.
    sizes.reserve(1);
    return sizes.data();
  }

  std::vector<attncheck_tensor> tensors(const Json& list, const CallMemory& memory,
                                        DLDevice device) {
    std::vector<attncheck_tensor> named;
    for (const Json& item : list) {
      named.push_back({keep(item.at("name")),
                       {.data = memory.address(item),
                        .device = device,
                        .ndim = static_cast<int>(item.at("shape").size()),
                        .dtype = dlpack_type(item.at("dtype")),
                        .shape = keep_sizes(item.at("shape")),
                        .strides = keep_sizes(item.at("strides")),
                        .byte_offset = 0}});
    }
    return named;
  }

  void add_params(const Json& object, const std::string& prefix) {
    for (const auto& item : object.items()) {
      const Json& value = item.value();
      if (value.is_object()) {
        add_params(value, prefix + item.key() + ".");
      } else if (!value.is_null()) {
        const double number = value.is_boolean()  ? static_cast<double>(value.get<bool>())
                              : value.is_number() ? value.get<double>()
                                                  : NAN;
        params_.push_back({keep(prefix + item.key()), number,
                           keep(value.is_string() ? value.get<std::string>() : value.dump())});
      }
    }
  }

  std::deque<std::string> texts_;
  std::deque<std::vector<int64_t>> sizes_;
  std::vector<attncheck_tensor> inputs_;
  std::vector<attncheck_tensor> outputs_;
  std::vector<attncheck_param> params_;
  char message_[kMessageBytes + 1] = {};
  attncheck_call call_;
};

// A kernel, and the way to the last error of its own copy of the CUDA runtime.
struct Served {
  const attncheck_kernel* kernel;
  std::function<int(const char**)> take_cuda_error;
};

class Server {
 public:
  // Throws if the kernel cannot be served.
  Server(const Served& served, const Json& setup)
      : kernel_(served.kernel),
        take_cuda_error_(served.take_cuda_error),
        poisons_(setup.at("poison")),
        untrusted_(setup.value("untrusted", false)) {
    const attncheck_kernel* kernel = served.kernel;
    if (kernel != nullptr && kernel->abi_version != ATTNCHECK_ABI_VERSION) {
      throw std::runtime_error("its abi_version is " + std::to_string(kernel->abi_version) +
                               ", and this release takes ATTNCHECK_ABI_VERSION " +
                               std::to_string(ATTNCHECK_ABI_VERSION));
    }
    if (kernel == nullptr || kernel->run == nullptr || words_in(kernel->variants).empty()) {
      throw std::runtime_error("its attncheck_kernel needs at least `run` and `variants`");
    }
    choose_device(setup.at("device"));
    memory_ = CallMemory(gpu_ ? &*gpu_ : nullptr);
  }

  Json greeting() const {
    std::vector<std::string> outputs = words_in(kernel_->outputs);
    outputs.emplace_back("out");
    return {{"variants", words_in(kernel_->variants)},
            {"dtypes", words_in(kernel_->dtypes)},
            {"arguments", words_in(kernel_->arguments)},
            {"outputs", outputs},
            {"params", words_in(kernel_->params)},
            {"dims", words_in(kernel_->dims)},
            {"layout", words_in(kernel_->layout)},
            {"precision", kernel_->precision != nullptr ? kernel_->precision : ""},
            {"device", device_name_},
            {"spreads", true},
            {"strided", kernel_->strided != 0}};
  }

  // Leaves the results in the payload.
  Json answer(const Message& request) try {
    const Json header = Json::parse(request.header);
    memory_.load(header, request.payload);
    const Call call(header, memory_, device_, gpu_ ? gpu_->stream() : nullptr);
    const Pages at_return(untrusted_ ? request.payload.size() : 0);
    const auto start = Clock::now();
    const int status = run(call, at_return);
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    const std::optional<std::string> refusal = take_refusal();
    const std::string code = "it returned " + std::to_string(status);
    if (status == ATTNCHECK_UNSUPPORTED) {
      return {{"status", "unsupported"},
              {"message", call.message().empty() ? "it does not say" : call.message()}};
    }
    const std::string said = call.message().empty() ? code : call.message();
    if (refusal) {
      return failure(kRefusedLaunch,
                     "a launch was refused: " + *refusal + "\n" +
                         (status == ATTNCHECK_OK ? "it returned ATTNCHECK_OK" : said));
    }
    if (status != ATTNCHECK_OK) {
      return failure(code, said);
    }
    memory_.read(request.payload);
    if (untrusted_ &&
        std::memcmp(at_return.data(), request.payload.data(), at_return.size()) != 0) {
      return failure("late work",
                     "its tensors changed after it had returned: it leaves work on another thread, "
                     "or on a stream that call->stream does not wait for");
    }
    Json reply = {{"status", "done"}, {"seconds", seconds}};
    if (memory_.disturbed_earlier_call()) {
      reply["stray"] = "it wrote to the tensors of an earlier call";
    }
    return reply;
  } catch (const NoRoom& refusal) {
    return {{"status", "unavailable"}, {"message", refusal.what()}};
  } catch (const DriverError& error) {
    return after(error);
  } catch (const std::exception& error) {
    return after_exception(error);
  }

 private:
  void choose_device(const std::string& asked) {
    const std::string own = kernel_->device != nullptr ? kernel_->device : "cpu";
    const auto type_of = [](const std::string& name) { return name.substr(0, name.find(':')); };
    device_name_ = asked.empty() ? own : asked;
    if (type_of(own) != "cpu" && type_of(own) != "cuda") {
      throw std::runtime_error("its device is '" + own + "', expected cpu or cuda");
    }
    if (type_of(device_name_) != type_of(own)) {
      throw std::runtime_error("it takes " + own + " memory, and --device says " + asked);
    }
    if (type_of(own) == "cuda") {
      const size_t colon = device_name_.find(':');
      device_ = {kDLCUDA,
                 colon == std::string::npos ? 0 : std::stoi(device_name_.substr(colon + 1))};
      gpu_.emplace(device_.device_id);
    }
  }

  int run(const Call& call, const Pages& at_return) {
    if (untrusted_) {
      stragglers_.before_call();
    }
    mallopt(M_PERTURB, poisons_ ? kPerturbWithNan : 0);
    const int status = kernel_->run(call.get(), kernel_->context);
    mallopt(M_PERTURB, 0);
    if (untrusted_) {
      memory_.read(at_return, CudaMemory::Order::of_stream);
      stragglers_.wait();
    }
    if (gpu_) {
      gpu_->wait();
    }
    return status;
  }

  // A refused launch returns nothing and runs nothing: only the runtime's last error tells of it.
  // Throws DriverError.
  std::optional<std::string> take_refusal() const {
    // Without a context there was no launch, and asking might start the runtime.
    if (!gpu_ && !wait_for_own_context()) {
      return std::nullopt;
    }
    const char* text = "";
    const int code = take_cuda_error_(&text);
    if (!refuses_launch(code)) {
      return std::nullopt;
    }
    return "CUDA error " + std::to_string(code) + ": " + text +
           " (see its grid, threads and shared memory)";
  }

  static Json failure(const std::string& kind, const std::string& message) {
    return {{"status", "failed"}, {"kind", kind}, {"message", message}};
  }

  // The next case gets a new process, and so a new context.
  static Json after(const DriverError& error) {
    Json reply =
        breaks_context(error.code())
            ? failure(kBrokenContext, std::string("it broke its CUDA context: ") + error.what())
            : failure("exception", error.what());
    reply["poisoned"] = true;
    return reply;
  }

  // What it had launched before it threw must not meet the next case.
  Json after_exception(const std::exception& thrown) const try {
    if (gpu_) {
      gpu_->wait();
    }
    take_refusal();
    return failure("exception", thrown.what());
  } catch (const DriverError& error) {
    return after(error);
  }

  const attncheck_kernel* kernel_;
  std::function<int(const char**)> take_cuda_error_;
  bool poisons_;
  bool untrusted_;
  std::string device_name_;
  DLDevice device_ = {kDLCPU, 0};
  std::optional<CudaMemory> gpu_;
  CallMemory memory_{nullptr};
  Stragglers stragglers_;
};

void send(int socket, const Json& header, std::span<const std::byte> payload = {}) {
  send_message(socket, header.dump(-1, ' ', false, Json::error_handler_t::replace), payload);
}

int serve(const std::function<Served()>& load) {
  // Out of the way of a kernel that writes to descriptors by number, and of programs that it
  // starts.
  constexpr int kHighDescriptor = 100;
  const int socket = fcntl(kWorkerSocket, F_DUPFD_CLOEXEC, kHighDescriptor);
  close(kWorkerSocket);
  // What it prints before a crash must not be lost.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  std::optional<Server> server;
  try {
    const Json setup = Json::parse(receive_message(socket).header);
    Json greeting;
    try {
      greeting = server.emplace(load(), setup).greeting();
    } catch (const std::exception& error) {
      greeting = {{"error", error.what()}};
    }
    greeting["protocol"] = kProtocol;
    send(socket, greeting);
    while (server) {
      const Message request = receive_message(socket);
      send(socket, server->answer(request), request.payload.bytes());
    }
  } catch (const ChannelClosed&) {
    if (server) {
      return 0;
    }
    std::fputs("this is a worker: run it through attncheck --impl worker:COMMAND\n", stderr);
  }
  return 2;
}

// A library may have been built with an earlier header, or may export nothing but its entry. Then
// only a shared runtime can be asked.
std::function<int(const char**)> cuda_errors_of(void* library) {
  if (void* own = dlsym(library, "attncheck_take_cuda_error_")) {
    return reinterpret_cast<decltype(&attncheck_take_cuda_error_)>(own);
  }
  const auto take = reinterpret_cast<int (*)()>(dlsym(library, "cudaGetLastError"));
  const auto describe =
      reinterpret_cast<const char* (*)(int)>(dlsym(library, "cudaGetErrorString"));
  return [=](const char** text) { return attncheck_take_error_(take, describe, text); };
}

}  // namespace

int library_main(const std::string& path) {
  return serve([&] {
    // Without a slash, dlopen would search the system's folders and not this one.
    void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW);
    if (library == nullptr) {
      throw std::runtime_error(dlerror());
    }
    void* entry = dlsym(library, "attncheck_entry");
    if (entry == nullptr) {
      throw std::runtime_error(
          "it does not export attncheck_entry. Include attncheck.h where that is defined");
    }
    return Served{reinterpret_cast<decltype(&attncheck_entry)>(entry)(), cuda_errors_of(library)};
  });
}

}  // namespace attncheck::adapters

int attncheck_serve(const attncheck_kernel* kernel) {
  return attncheck::adapters::serve([=] {
    return attncheck::adapters::Served{kernel, attncheck_take_cuda_error_};
  });
}
