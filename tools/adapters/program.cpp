// exec:COMMAND, which runs once for each case as COMMAND CASE_FILE RESULT_FILE.
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "tools/adapters/child.h"
#include "tools/adapters/janitor.h"
#include "tools/adapters/user_kernel.h"

namespace attncheck::adapters {
namespace {

namespace fs = std::filesystem;

// As in Automake's and Meson's tests.
constexpr int kSkipStatus = 77;

class TemporaryFolder {
 public:
  explicit TemporaryFolder(const Janitor& janitor) : janitor_(janitor) {
    path_ = fs::absolute(fs::temp_directory_path() / "attncheck-XXXXXX").string();
    if (mkdtemp(path_.data()) == nullptr) {
      refuse("cannot make the folder {}: {}. TMPDIR chooses another place", path_,
             std::strerror(errno));
    }
    janitor_.watch(path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
    janitor_.forget(path_);
  }

  std::string file(const std::string& name) const { return path_ + "/" + name; }

 private:
  const Janitor& janitor_;
  std::string path_;
};

class Program final : public UserKernel {
 public:
  Program(const std::string& name, const KernelOptions& options)
      : UserKernel(name, {.device = options.device.empty() ? "cpu" : options.device}, options),
        launch_{command_words(name.substr(name.find(':') + 1)),
                {"ATTNCHECK_DEVICE=" + traits().device}},
        janitor_(options.program) {
    if (!options.timed) {
      // glibc then fills new memory with 0xfe, so an output left unwritten is not 0 by luck.
      launch_.environment.emplace_back("MALLOC_PERTURB_=1");
      launch_.environment.push_back(without_malloc_cache());
    }
  }

 private:
  RunResult call(const Problem& problem, const TensorMap& inputs, const TensorMap& outputs,
                 const std::optional<Turn>& /*turn*/) const override {
    const TemporaryFolder folder(janitor_);
    const std::string case_file = folder.file("case.safetensors");
    const std::string result_file = folder.file("result.safetensors");
    save_case(case_file, {problem.variant->name, declaration().params_to_pass(problem), inputs});

    Launch launch = launch_;
    launch.command.insert(launch.command.end(), {case_file, result_file});
    const Stopwatch stopwatch;
    Child child(launch, janitor_);
    child.echo();
    Deadline deadline(time_limits().for_call(problem), child.pid());
    while (!child.ending() && !deadline.has_passed() && !interrupted()) {
      child.poll();
    }
    const std::optional<Ending> ending = child.ending();
    const std::string printed = child.take_output();
    if (interrupted()) {
      return skip("interrupted");
    }
    if (!ending) {
      time_limits().note_hang();
      time_limits().note_loss(problem, stopwatch.seconds());
      return hang(stopwatch.seconds(), printed);
    }
    if (!ending->by_signal && ending->code == kSkipStatus) {
      return declined(printed.empty() ? ending->describe() : printed);
    }
    if (ending->by_signal || ending->code != 0) {
      return failure(ending->describe(), ending->describe(), printed);
    }
    time_limits().note_answer(problem, stopwatch.seconds());
    RunResult result = read_result(problem, case_file, result_file, outputs, printed);
    result.changed_input = changed_input(problem, case_file, inputs);
    return result;
  }

  // What the case file now holds of the inputs that a program may update there.
  static TensorMap updated_in(const Problem& problem, const std::string& case_file) try {
    const Names names = problem.variant->inputs_that_are(TensorTrait::updated_in_place);
    TensorMap tensors = names.empty() ? TensorMap() : read_safetensors(case_file).tensors;
    std::erase_if(tensors, [&](const auto& entry) { return !contains(names, entry.first); });
    return tensors;
  } catch (const InputError&) {
    // It may move or remove the file, and then has to return them.
    return {};
  }

  static RunResult read_result(const Problem& problem, const std::string& case_file,
                               const std::string& file, const TensorMap& outputs,
                               const std::string& printed) {
    TensorMap updated = updated_in(problem, case_file);
    if (!fs::exists(file) && updated.empty()) {
      return failure("no result", "it exited with status 0, but wrote no result file", printed);
    }
    try {
      TensorMap returned = fs::exists(file) ? read_safetensors(file).tensors : TensorMap();
      returned.merge(updated);
      return deliver(problem, returned, outputs);
    } catch (const InputError& error) {
      // The path is gone by the time anybody reads this.
      const std::string_view message = error.what();
      return failure("unreadable",
                     fmt::format("its result file cannot be read: {}",
                                 message.substr(message.find(": ", file.size()) + 2)));
    }
  }

  // A program that maps the case file may write through to it.
  static std::optional<std::string> changed_input(const Problem& problem, const std::string& file,
                                                  const TensorMap& inputs) try {
    for (const auto& [name, tensor] : read_safetensors(file).tensors) {
      if (inputs.contains(name) && !problem.variant->updates_in_place(name) &&
          !same_bits(tensor, inputs.at(name))) {
        return fmt::format("it changed its input '{}' in the case file", name);
      }
    }
    return std::nullopt;
  } catch (const InputError&) {
    // It may move or remove the file.
    return std::nullopt;
  }

  Launch launch_;
  Janitor janitor_;
};

}  // namespace

UserKernelPtr open_program(const std::string& name, const KernelOptions& options) {
  return std::make_shared<Program>(name, options);
}

}  // namespace attncheck::adapters
