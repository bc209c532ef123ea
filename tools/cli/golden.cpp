// Writing golden vectors, and checking them and against them.
#include "core/error.h"
#include "core/stored/requests.h"
#include "golden/folder.h"
#include "golden/verify.h"
#include "judge/judge.h"
#include "properties/checks/properties.h"
#include "properties/variants/softmax_mods.h"
#include "reports/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/implementations.h"
#include "tools/cli/inputs.h"
#include "tools/cli/layout_advice.h"
#include "tools/cli/loose_files.h"
#include "tools/cli/session.h"

namespace attncheck::cli {
namespace {

golden::Selection golden_selection(const Options& options) {
  golden::Selection selection{.variants = options.variants,
                              .dims = DimRules::parse(options.dims),
                              .params = fixed_params(options),
                              .always = listed_in(options.always)};
  const TypeRequests types = TypeRequests::parse(options.dtypes);
  selection.dtypes = types.storages;
  selection.types = types.by_name;
  if (options.command == "golden generate") {
    selection.dims = suites::within_mods(selection.dims, selection.params);
  }
  return selection;
}

std::optional<Execution> read_vector_result(const Options& options,
                                            const std::filesystem::path& stem,
                                            const Problem& problem) {
  Names files;
  for (const char* extension : {".safetensors", ".npz", ".npy", ".skip"}) {
    if (std::filesystem::exists(stem.string() + extension)) {
      files.push_back(stem.string() + extension);
    }
  }
  if (files.size() > 1) {
    refuse("one vector has several results: {}", join(files));
  }
  if (files.empty()) {
    return std::nullopt;
  }
  if (files[0].ends_with(".skip")) {
    return Execution{{RunResult::Status::unsupported, "marked as skipped"}};
  }
  const TensorMap saved = read_loose_result(options, problem, files[0]).outputs;
  try {
    const TensorMap outputs = read_in_layout(options, problem, saved);
    require_result_fits(problem, outputs);
    return Execution{.outputs = outputs};
  } catch (const InputError& error) {
    refuse("{}: {}", files[0], error.what());
  }
}

golden::ResultSource result_folder(const Options& options, const std::string& folder) {
  if (!std::filesystem::is_directory(folder)) {
    refuse("--results: {} is not a folder", folder);
  }
  return {folder, [&options, folder](const std::string& id, const Problem& problem) {
            return read_vector_result(options, std::filesystem::path(folder) / id, problem);
          }};
}

}  // namespace

int golden_generate_command(const Options& options) {
  // Enough to see what kind of design does not fit.
  constexpr size_t kMostShown = 12;
  golden::GenerateOptions generate{.selection = golden_selection(options), .seed = options.seed};
  if (!options.precision.empty()) {
    generate.contract = Contract::parse(options.precision);
  }
  for (const std::string& name : options.required) {
    generate.promises.push_back(find_property(name).name);
  }
  golden::require_suite_folder(options.golden_folder);
  Session session(options);
  generate.progress = [&](int64_t done, int64_t planned) { session.show_progress(done, planned); };
  const golden::Suite suite = golden::generate_suite(generate);
  golden::write_suite(options.golden_folder, suite);
  session.clear_progress();

  for (size_t i = 0; i < std::min(suite.left_out.size(), kMostShown); ++i) {
    fmt::print("left out {}\n", suite.left_out[i]);
  }
  size_t bytes = 0;
  for (const std::string& file : suite.files) {
    bytes += file.size();
  }
  fmt::print("{}: {} vectors, {:.1f} MiB, contract {}; {} left out\n",
             printable(options.golden_folder), suite.entries.size(),
             static_cast<double>(bytes) / (1 << 20), generate.contract.name(),
             suite.left_out.size());
  return exit_status(Verdict::pass);
}

int golden_verify_command(const Options& options) {
  Session session(options);
  golden::VerifyOptions verify{.selection = golden_selection(options), .ids = options.vectors};
  for (const std::string& folder : options.result_folders) {
    verify.results.push_back(result_folder(options, folder));
  }
  Options selection = options;
  selection.cancelled = verify.interrupted = Session::watch_interrupts();
  if (!options.implementations.empty()) {
    verify.candidates = select_candidates(selection, session.report());
  }
  verify.progress = [&](int64_t done, int64_t planned) { session.show_progress(done, planned); };
  golden::verify_suite(options.golden_folder, verify, session.report());
  fit_advice_to_layout(session.report(), options.layout);
  return session.finish();
}

}  // namespace attncheck::cli
