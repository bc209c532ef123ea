// attncheck._native: compare, run and watch, on arrays that DLPack lends.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/parallel.h"
#include "core/safetensors.h"
#include "reference/gpu/coverage.h"
#include "reports/json.h"
#include "reports/views.h"
#include "tools/cli/cases.h"
#include "tools/cli/inputs.h"
#include "tools/cli/session.h"
#include "tools/python/native_own.h"
#include "tools/python/watch_job.h"

namespace attncheck::cli {
namespace {

namespace nb = nanobind;

// An object with __dlpack__, and the type that its bits stand for, if another one.
using Loans = std::map<std::string, std::pair<nb::object, std::string>>;
// In place of that type: the array is to stay on the oracle's device.
constexpr const char* kOnDevice = "on device";
using Words = std::map<std::string, Names>;

std::optional<DType> type_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  static const std::map<std::pair<Code, int>, DType> kTypes = {
      {{Code::Float, 64}, DType::f64},  {{Code::Float, 32}, DType::f32},
      {{Code::Float, 16}, DType::f16},  {{Code::Bfloat, 16}, DType::bf16},
      {{Code::Int, 64}, DType::i64},    {{Code::Int, 32}, DType::i32},
      {{Code::Int, 16}, DType::i16},    {{Code::Int, 8}, DType::i8},
      {{Code::UInt, 64}, DType::u64},   {{Code::UInt, 32}, DType::u32},
      {{Code::UInt, 16}, DType::u16},   {{Code::UInt, 8}, DType::u8},
      {{Code::Bool, 8}, DType::boolean}};
  const auto found = kTypes.find({static_cast<Code>(type.code), type.bits});
  return found == kTypes.end() || type.lanes != 1 ? std::nullopt : std::optional(found->second);
}

// Those on a device get stand-ins among the mirrors.
TensorMap borrow(const Loans& loans, reference::gpu::Mirrors* mirrors = nullptr) {
  TensorMap tensors;
  for (const auto& [name, loan] : loans) {
    const auto array = std::make_shared<nb::ndarray<nb::ro>>();
    const bool stays = loan.second == kOnDevice && mirrors != nullptr;
    const bool lent = nb::try_cast(loan.first, *array, /*convert=*/false) &&
                      (stays || array->device_type() == nb::device::cpu::value);
    const bool is_as_lent = stays || loan.second.empty() || loan.second == "u8";
    const auto dtype = !lent        ? std::nullopt
                       : is_as_lent ? type_of(array->dtype())
                                    : parse_stored_type(loan.second);
    if (!dtype) {
      refuse(
          "tensor '{}': expected a dense array of f64, f32, f16, bf16, fp8, integers or booleans",
          name);
    }
    const Shape shape(array->shape_ptr(), array->shape_ptr() + array->ndim());
    element_count(shape);
    // Nothing writes to inputs or to saved results.
    auto* data = static_cast<std::byte*>(const_cast<void*>(array->data()));
    const Tensor tensor(*dtype, shape, {array->stride_ptr(), array->stride_ptr() + array->ndim()},
                        data, array);
    tensors[name] = stays ? mirrors->stand_in_for(tensor) : tensor;
  }
  return tensors;
}

nb::tuple lend(const Tensor& tensor) {
  const auto* packed = new Tensor(tensor.contiguous());
  const nb::capsule owner(packed, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const nb::ndarray<nb::memview, uint8_t> bytes(packed->data(),
                                                {static_cast<size_t>(packed->byte_count())}, owner);
  return nb::make_tuple(name_of(tensor.dtype()), tensor.shape(), bytes);
}

void save_tensors(const std::string& path, const Loans& tensors, const Metadata& metadata) {
  write_safetensors(path, {borrow(tensors), metadata});
}

nb::tuple load_tensor(const std::string& path, const std::string& name) {
  const StoredTensors file = open_tensor_file(path);
  if (!file.loaders.contains(name)) {
    refuse("{} has no tensor '{}'", path, name);
  }
  return lend(file.loaders.at(name)(Opaque::refuse).clone());
}

Options options_in(Words words) {
  const auto last = [&](const char* name) { return words[name].empty() ? "" : words[name].back(); };
  Options options;
  for (const auto& [name, values] : words) {
    for (const std::string& value : values) {
      options.arguments.insert(options.arguments.end(), {"--" + name, value});
    }
  }
  options.implementations = words["impl"];
  options.variants = words["variant"];
  options.dtypes = words["dtype"];
  options.params = words["param"];
  options.dims = words["dim"];
  options.always = words["always"];
  options.layout = words["layout"];
  options.precision = last("precision");
  options.rows = last("rows");
  options.heads = last("heads");
  options.device = last("device");
  options.arrays = last("arrays");
  options.oracle = last("oracle");
  options.report = last("report");
  options.junit = last("junit");
  options.markdown = last("markdown");
  options.html = last("html");
  if (!last("timeout").empty()) {
    options.timeout = std::strtod(last("timeout").c_str(), nullptr);
  }
  if (!last("threads").empty()) {
    const int64_t threads = parse_count(last("threads")).value_or(0);
    if (threads < 1 || threads > kMaxThreads) {
      refuse("threads: expected 1 to {}, found {}", kMaxThreads, last("threads"));
    }
    options.threads = threads;
  }
  return options;
}

// One call, made on a thread of its own, so that its OpenMP settings touch no other library's.
class Job {
 public:
  Job(const Words& words, const std::string& program, const std::string& python,
      std::optional<int> caller)
      : options_(options_in(words)) {
    options_.program = program;
    options_.python = python;
    options_.cancelled = &cancelled_;
    if (caller) {
      options_.caller = {*caller};
    }
  }

  void cancel() { cancelled_ = true; }

  // The report as text and as JSON. `chosen` is given if the arrays decide where they are judged.
  std::pair<std::string, std::string> compare(const Loans& inputs,
                                              const std::optional<Loans>& outputs,
                                              const Venue* chosen) {
    std::optional<Venue> venue = chosen != nullptr ? std::optional(*chosen) : std::nullopt;
    reference::gpu::Mirrors* mirrors = venue ? &venue->mirrors : nullptr;
    const TensorMap given = borrow(inputs, mirrors);
    const TensorMap result = borrow(outputs.value_or(Loans()), mirrors);
    const nb::gil_scoped_release unlocked;
    begin("compare");
    const bool only_judges = outputs && options_.implementations.empty() &&
                             options_.dtypes.empty() && options_.always.empty();
    if (venue && !(only_judges && reference::gpu::is_validated_unread(case_of(given)))) {
      mirrors->bring_to_host();
    }
    const ResultsFor results = [&](const Problem& problem) {
      return std::vector<SavedResult>{
          {"outputs", read_in_layout(options_, problem, result), contract_for_results(options_)}};
    };
    Session session(options_);
    compare_problems(options_, problems(given), outputs ? results : nullptr, session.report(),
                     venue);
    session.stop_clock();
    session.write_views();
    return {as_utf8(to_terminal_text(session.report())), to_json_text(session.report())};
  }

  nb::dict run(const Loans& inputs) {
    const TensorMap given = borrow(inputs);
    Execution execution;
    {
      const nb::gil_scoped_release unlocked;
      begin("run");
      execution = run_problem(options_, problems(given));
    }
    if (!execution.done() || execution.bad_write) {
      throw std::runtime_error(as_utf8(options_.implementations[0] + " failed: " +
                                       execution.bad_write.value_or(execution.result.message)));
    }
    nb::dict outputs;
    for (const auto& [name, tensor] : execution.outputs) {
      outputs[name.c_str()] = lend(tensor);
    }
    return outputs;
  }

 private:
  void begin(const std::string& command) {
    options_.command = command;
    options_.arguments.insert(options_.arguments.begin(), command);
    cancel_loops_when(&cancelled_);
    if (options_.threads) {
      set_thread_count(*options_.threads);
    }
  }

  Case case_of(const TensorMap& inputs) const {
    return {options_.variants[0], Params::from_assignments(options_.params), inputs};
  }

  std::vector<Problem> problems(const TensorMap& inputs) const {
    return problems_of(options_, case_of(inputs));
  }

  Options options_;
  std::atomic<bool> cancelled_ = false;
};

void start_watch(WatchJob* job, const Words& words, const std::string& model,
                 const std::string& failures, const Names& arguments) {
  Options options = options_in(words);
  options.command = "watch";
  options.arguments = arguments;
  options.failures = failures;
  new (job) WatchJob(options, model);
}

WatchSummary judge_watched(WatchJob& job, const CallSite& site, const Loans& inputs,
                           const Loans& outputs, const std::string& params,
                           const std::string& contract, const Venue& chosen) {
  Venue venue = chosen;
  const Case given{"softmax", Params::parse(params), borrow(inputs, &venue.mirrors)};
  const Tensor out = borrow(outputs, &venue.mirrors).at("out");
  const nb::gil_scoped_release unlocked;
  if (!reference::gpu::is_validated_unread(given)) {
    venue.mirrors.bring_to_host();
  }
  return job.watcher().judge_call(site, validate(given), out, Contract::parse(contract), venue);
}

void define_venue(nb::module_& module) {
  nb::class_<Venue>(module, "Venue").def_prop_ro("has_device", [](const Venue& venue) {
    return venue.device != nullptr;
  });
  const auto choose = [](const std::string& choice, std::optional<int> gpu) {
    return reference::gpu::choose_venue(choice, gpu);
  };
  module.def("choose_venue", choose, nb::arg(), nb::arg().none());
  module.attr("ON_DEVICE") = kOnDevice;
}

std::string verdict_on(const WatchSummary& calls) {
  Report report{.watch = calls};
  decide_watch(report);
  return name_of(report.verdict);
}

void define_watching(nb::module_& module) {
  nb::class_<CallSite>(module, "CallSite").def(nb::init<std::string, std::string, Names>());
  nb::class_<WatchSummary>(module, "WatchSummary").def("verdict", verdict_on);
  nb::class_<WatchJob>(module, "WatchJob")
      .def("__init__", start_watch)
      .def("judge_call", judge_watched)
      .def("list_call",
           [](WatchJob& job, const CallSite& site, const std::string& reason) {
             return job.watcher().list_call(site, reason);
           })
      .def("report_on", &WatchJob::report_on)
      .def("report", &WatchJob::report)
      .def("finish", &WatchJob::finish);
}

}  // namespace
}  // namespace attncheck::cli

// NOLINTBEGIN(performance-unnecessary-value-param): the macro's own signature.
NB_MODULE(_native, module) {
  namespace nb = nanobind;
  using attncheck::cli::Job;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*unused*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const attncheck::InputError& error) {
      PyErr_SetString(PyExc_ValueError, attncheck::as_utf8(error.what()).c_str());
    }
  });
  // A traceback that outlives the interpreter's modules may hold a Job.
  nb::set_leak_warnings(false);
  attncheck::cli::define_venue(module);
  nb::class_<Job>(module, "Job")
      .def(nb::init<const attncheck::cli::Words&, const std::string&, const std::string&,
                    std::optional<int>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("cancel", &Job::cancel)
      .def("compare", &Job::compare, nb::arg(), nb::arg().none(), nb::arg().none())
      .def("run", &Job::run);
  module.def("save_tensors", &attncheck::cli::save_tensors);
  module.def("load_tensor", &attncheck::cli::load_tensor);
  attncheck::cli::bind_own_variants(module);
  attncheck::cli::define_watching(module);
}
// NOLINTEND(performance-unnecessary-value-param)
