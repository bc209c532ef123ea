// py:, lib: and worker:, whose kernels live in a process that answers one case after another.
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <mutex>

#include "core/error.h"
#include "core/stored/requests.h"
#include "tools/adapters/arena.h"
#include "tools/adapters/connection.h"
#include "tools/adapters/janitor.h"
#include "tools/adapters/library.h"
#include "tools/adapters/python.h"
#include "tools/adapters/user_kernel.h"

namespace attncheck::adapters {
namespace {

using Json = nlohmann::json;

std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Launch launch_for(const std::string& name, const KernelOptions& options) {
  const std::string target = name.substr(name.find(':') + 1);
  Launch launch;
  if (name.starts_with("worker:")) {
    launch.command = command_words(target);
  } else {
    launch = name.starts_with("py:") ? python_launch("_worker", options.python)
                                     : Launch{{options.program, kLibraryFlag}};
    launch.command.push_back(target);
  }
  if (!options.timed) {
    launch.environment.push_back(without_malloc_cache());
  }
  if (!options.timed && std::getenv("OMP_WAIT_POLICY") == nullptr) {
    // Between calls, the kernel's threads would spin on the cores that the oracle needs.
    launch.environment.emplace_back("OMP_WAIT_POLICY=passive");
  }
  return launch;
}

// Starts a worker, again and again if need be.
class Starter {
 public:
  Starter(const std::string& name, const KernelOptions& options)
      : name_(name), options_(options), janitor_(options.program) {}

  bool is_caller() const { return options_.caller.has_value(); }
  const Json& greeting() const { return greeting_; }
  double seconds() const { return seconds_; }
  int last_resort() const { return options_.last_resort; }

  // Refuses a kernel that does not load.
  std::unique_ptr<Connection> start() {
    const Stopwatch stopwatch;
    auto connection = is_caller() ? std::make_unique<Connection>(Descriptor(dup(*options_.caller)),
                                                                 options_.interrupted)
                                  : std::make_unique<Connection>(launch_for(name_, options_),
                                                                 janitor_, options_.interrupted);
    greet(*connection);
    if (greeting_.value("protocol", 0) != kProtocol) {
      refuse("{} was built with, or has imported, another version of attncheck", name_);
    }
    if (greeting_.contains("error")) {
      refuse("{}: {}", name_, excerpt(greeting_.at("error").get<std::string>()));
    }
    connection->recognize(greeting_.value("pid", 0));
    connection->echo();
    seconds_ = stopwatch.seconds();
    return connection;
  }

 private:
  void greet(Connection& connection) {
    const Json setup = {{"protocol", kProtocol},
                        {"device", options_.device},
                        {"arrays", options_.arrays},
                        {"poison", !options_.timed},
                        {"untrusted", options_.untrusted}};
    const Patience limit = TimeLimits(options_.timeout).for_loading();
    try {
      greeting_ = parse_json(connection.ask(text_of(setup), Pages(), limit).header);
    } catch (const WorkerLost& lost) {
      if (lost.cause == WorkerLost::Cause::interrupted) {
        refuse("interrupted");
      }
      const std::string printed = excerpt(connection.take_output());
      refuse("{} did not load: {}{}", name_,
             lost.cause == WorkerLost::Cause::ended
                 ? lost.how
                 : fmt::format("no answer in {:g} s", limit.seconds),
             printed.empty() ? "" : ". It printed:\n    " + printed);
    }
  }

  std::string name_;
  KernelOptions options_;
  Janitor janitor_;
  Json greeting_;
  double seconds_ = 0;
};

Declaration declaration_in(const std::string& name, const Json& greeting,
                           const KernelOptions& options) try {
  const auto list = [&](const char* key) { return greeting.value(key, Names()); };
  Declaration declared{.variants = list("variants"),
                       .arguments = list("arguments"),
                       .by_signature = greeting.contains("needs"),
                       .needs = list("needs"),
                       .outputs = list("outputs"),
                       .params = Params::from_assignments(list("params")),
                       .dims = list("dims"),
                       .layout = list("layout"),
                       .precision = greeting.value("precision", ""),
                       .device = greeting.at("device"),
                       .strided = greeting.at("strided"),
                       .spreads = greeting.value("spreads", false),
                       .autograd = greeting.value("autograd", false)};
  const TypeRequests types = TypeRequests::parse(list("dtypes"));
  declared.dtypes = types.storages;
  declared.types = types.by_name;
  if (!declared.by_signature) {
    declared.require_known_names(options.examples);
  }
  return declared;
} catch (const InputError& error) {
  refuse("{}: in what it declares: {}", name, error.what());
}

// JSON writes a whole number without a point, and Python would take it for an int.
Json params_for_worker(const Problem& problem, const Declaration& declaration) {
  using Kind = ParamSpec::Kind;
  Json params = declaration.params_to_pass(problem).json();
  for (const ParamSpec& spec : problem.variant->params) {
    const bool is_real =
        spec.kind == Kind::real || spec.kind == Kind::non_negative || spec.kind == Kind::positive;
    if (is_real && params.contains(spec.name) && params.at(spec.name).is_number()) {
      params[spec.name] = params.at(spec.name).get<double>();
    }
    if (spec.only_judges && spec.kind != Kind::expression && !params.contains(spec.name)) {
      params[spec.name] = Json::parse(spec.default_value);
    }
  }
  return params;
}

Json request_for(const Problem& problem, const Declaration& declaration, const Arena& arena,
                 const Patience& patience, const std::optional<Turn>& turn) {
  Json request = {
      {"variant", problem.variant->name}, {"params", params_for_worker(problem, declaration)},
      {"absent", problem.absent},         {"interval", patience.interval()},
      {"inputs", Json::array()},          {"outputs", Json::array()}};
  for (const std::string& output : absent_outputs(problem)) {
    request["absent"].push_back(output);
  }
  for (const TensorSpec& spec : problem.output_specs) {
    if (is_gradient(spec.name)) {
      request["differentiated"].push_back(differentiated_by(spec.name));
    }
  }
  if (turn) {
    request.update(
        {{"series", turn->series}, {"place", turn->place}, {"interleaved", turn->interleaved}});
  }
  for (const Slot& slot : arena.slots()) {
    Json entry = {
        {"name", slot.name},
        {"dtype", name_of(slot.source.dtype())},
        {"shape", slot.source.shape()},
        {"strides", slot.source.strides()},
        {"begin", slot.begin},
        {"end", slot.end},
        {"in_place", slot.use == Use::updated_in_place},
        {"weight", !slot.is_output() && problem.input_spec(slot.name).role == TensorRole::weight}};
    if (slot.spread) {
      entry["pieces"] = slot.source.dim(*slot.spread);
      entry["apart"] = slot.source.strides()[*slot.spread] * byte_size(slot.source.dtype());
    }
    request[slot.is_output() ? "outputs" : "inputs"].push_back(entry);
  }
  return request;
}

// The outputs that it wrote in place, and those that follow the arena.
TensorMap returned_in(const Json& reply, const Pages& payload, const Arena& arena) {
  TensorMap returned = tensors_in(reply.value("returned", Json::array()), payload);
  for (const Slot& slot : arena.slots()) {
    if (slot.use != Use::input) {
      returned.try_emplace(slot.name, slot.view(payload.data()));
    }
  }
  return returned;
}

class Worker final : public UserKernel {
 public:
  Worker(const std::string& name, const KernelOptions& options, std::unique_ptr<Starter> starter,
         std::unique_ptr<Connection> connection)
      : UserKernel(name, declaration_in(name, starter->greeting(), options), options,
                   starter->greeting().value("replay", "")),
        starter_(std::move(starter)),
        connection_(std::move(connection)) {}

  ~Worker() override {
    if (connection_) {
      connection_->close();
    }
  }

  std::unique_lock<std::recursive_mutex> reserve() const override {
    return std::unique_lock(mutex_);
  }

 private:
  RunResult call(const Problem& problem, const TensorMap& inputs, const TensorMap& outputs,
                 const std::optional<Turn>& turn) const override {
    Arena arena;
    for (const TensorSpec& spec : problem.input_specs) {
      const bool in_place = problem.variant->updates_in_place(spec.name);
      arena.add(spec.name, in_place ? Use::updated_in_place : Use::input, inputs.at(spec.name));
    }
    for (const auto& [name, tensor] : outputs) {
      if (declaration().writes(name) && !problem.variant->updates_in_place(name)) {
        const Shape& shape = tensor.shape();
        arena.add(name, Use::output,
                  {tensor.dtype(), shape, row_major_strides(shape), nullptr, nullptr});
      }
    }
    const Pages& payload = arena.fill();

    // One case at a time: a GPU is shared, and a kernel need not be safe for threads.
    const std::lock_guard lock(mutex_);
    if (auto obstacle = restart_if_lost()) {
      return *obstacle;
    }
    const Patience patience = time_limits().for_call(problem);
    const Stopwatch stopwatch;
    try {
      const Message reply = connection_->ask(
          text_of(request_for(problem, declaration(), arena, patience, turn)), payload, patience);
      RunResult result = read_reply(problem, reply, arena, outputs, stopwatch.seconds());
      if (result.status == RunResult::Status::done) {
        time_limits().note_answer(problem, stopwatch.seconds());
      }
      return result;
    } catch (const WorkerLost& lost) {
      return after_loss(problem, lost, stopwatch.seconds());
    }
  }

  std::optional<RunResult> restart_if_lost() const {
    if (interrupted()) {
      return skip("interrupted");
    }
    if (connection_) {
      return std::nullopt;
    }
    if (!gone_.empty()) {
      return give_up(gone_);
    }
    try {
      connection_ = starter_->start();
      time_limits().note_restart();
      return std::nullopt;
    } catch (const InputError& error) {
      gone_ = fmt::format("it could not be started again: {}", error.what());
      return give_up(gone_);
    }
  }

  RunResult read_reply(const Problem& problem, const Message& message, const Arena& arena,
                       const TensorMap& outputs, double seconds) const try {
    const Json reply = parse_json(message.header);
    const std::string status = reply.at("status");
    const std::string printed = connection_->take_output();
    if (status == "unsupported") {
      return declined(reply.at("message"));
    }
    if (status == "unavailable") {
      return skip(reply.at("message"));
    }
    const bool poisoned = reply.value("poisoned", false);
    if (status == "timed out") {
      time_limits().note_hang();
      time_limits().note_loss(problem, seconds);
      if (poisoned) {
        drop(problem, 0, "a case that hung may still occupy the GPU");
      }
      return hang(seconds, "");
    }
    if (status != "done") {
      if (poisoned) {
        drop(problem, 0, "a case broke its CUDA context");
      }
      return failure(reply.at("kind"), reply.at("message"), printed);
    }
    if (message.payload.size() < arena.size()) {
      refuse("the reply is too short");
    }
    RunResult result = deliver(problem, returned_in(reply, message.payload, arena), outputs);
    result.seconds = reply.at("seconds");
    result.changed_input = arena.changed_input(message.payload.data());
    result.stray_write = reply.contains("stray") ? excerpt(reply.at("stray").get<std::string>())
                                                 : arena.stray_write(message.payload.data());
    return result;
  } catch (const std::exception& error) {
    throw WorkerLost{WorkerLost::Cause::ended,
                     fmt::format("it damaged its worker's reply: {}", error.what())};
  }

  RunResult after_loss(const Problem& problem, const WorkerLost& lost, double seconds) const {
    const std::string printed = connection_->take_output();
    if (interrupted()) {
      connection_.reset();
      return skip("interrupted");
    }
    const bool hung = lost.cause == WorkerLost::Cause::timed_out;
    if (hung) {
      time_limits().note_hang();
    }
    drop(problem, hung ? seconds : 0,
         hung ? "it hangs where Python cannot stop it" : "it has ended");
    if (starter_->is_caller()) {
      // The caller may never get to show the report.
      dprintf(starter_->last_resort(),
              "attncheck: %s %s the Python process, on %s %s with %s. Pass it by name, as "
              "\"py:FILE:FUNCTION\", to check it in a process of its own\n",
              name().c_str(), hung ? "hangs" : "has ended", name_of(problem.storage).c_str(),
              problem.variant->name.c_str(), problem.describe_dims().c_str());
    }
    return hung ? hang(seconds, printed) : failure(lost.how, lost.how, printed);
  }

  void drop(const Problem& problem, double seconds, const std::string& why) const {
    connection_.reset();
    time_limits().note_loss(problem, seconds + starter_->seconds());
    if (starter_->is_caller()) {
      gone_ = fmt::format(
          "the calling process cannot go on, because {}. Pass the kernel by name, as "
          "\"py:FILE:FUNCTION\", and such a case costs only a worker",
          why);
    }
  }

  std::unique_ptr<Starter> starter_;
  mutable std::recursive_mutex mutex_;
  mutable std::unique_ptr<Connection> connection_;
  mutable std::string gone_;  // why there will be no new worker
};

}  // namespace

UserKernelPtr open_worker(const std::string& name, const KernelOptions& options) {
  auto starter = std::make_unique<Starter>(name, options);
  auto connection = starter->start();
  return std::make_shared<Worker>(name, options, std::move(starter), std::move(connection));
}

}  // namespace attncheck::adapters
