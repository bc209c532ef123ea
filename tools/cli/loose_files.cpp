#include "tools/cli/loose_files.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "core/error.h"
#include "core/expressions/captured.h"
#include "core/tensor_files.h"
#include "reports/tell.h"
#include "tools/cli/loose_names.h"
#include "tools/cli/loose_params.h"

namespace attncheck::cli {
namespace {

namespace fs = std::filesystem;

// A checkpoint has thousands.
std::string first_names(const Names& names) {
  constexpr int64_t kShown = 12;
  if (std::ssize(names) <= kShown) {
    return names.empty() ? "none" : join(names);
  }
  return fmt::format("{} and {} more", join({names.begin(), names.begin() + kShown}),
                     names.size() - kShown);
}

struct FileArgument {
  std::string tensor;  // empty for every tensor of the file
  std::string path;
};

// A path may itself hold '=', so a file that exists wins over NAME=FILE.
FileArgument parse_file_argument(const std::string& text) {
  const size_t equals = text.find('=');
  std::error_code ignored;
  if (equals == std::string::npos || text.find('/') < equals || fs::exists(text, ignored)) {
    return {"", text};
  }
  return {schema_name(text.substr(0, equals)), text.substr(equals + 1)};
}

bool asks_for_bf16(const Options& options, const std::string& name) {
  return std::ranges::any_of(options.dtypes, [&](const std::string& item) {
    const Names sides = split(item, '=');
    return (sides.size() == 1 || sides[0] == name) &&
           parse_stored_type(sides.back()) == DType::bf16;
  });
}

class LooseFile {
 public:
  explicit LooseFile(const std::string& path) : path_(path), stored_(open_tensor_file(path)) {
    for (const auto& [name, loader] : stored_.loaders) {
      names_.push_back(name);
    }
    for (const auto& [name, text] : stored_.texts) {
      names_.push_back(name);
    }
  }

  const Names& names() const { return names_; }
  bool is_text(const std::string& stored_name) const { return stored_.texts.contains(stored_name); }

  // A .npy file, or what np.savez makes of one array without a name.
  bool is_nameless() const { return names_ == Names{""} || names_ == Names{"arr_0"}; }
  std::string name_from_path() const { return schema_name(fs::path(path_).stem().string()); }

  // The stored name of the tensor that NAME=FILE means.
  std::string pick(const std::string& wanted) const {
    Names matches;
    std::ranges::copy_if(names_, std::back_inserter(matches),
                         [&](const std::string& name) { return schema_name(name) == wanted; });
    if (contains(matches, wanted)) {
      return wanted;
    }
    if (matches.size() != 1 && names_.size() != 1) {
      refuse("{}: expected a tensor '{}' or a single tensor, found: {}", path_, wanted,
             first_names(names_));
    }
    return matches.empty() ? names_[0] : matches[0];
  }

  // Those of a case, and entries of the metadata that have a parameter's name.
  Params params_in_metadata(const Variant& variant) const try {
    Names assignments;
    for (const auto& [key, text] : stored_.metadata) {
      if (is_parameter(variant, schema_name(key))) {
        assignments.push_back(schema_name(key) + "=" + text);
      }
    }
    const TensorFile header{.metadata = stored_.metadata};
    if (!holds_case(header)) {
      return Params::from_assignments(assignments);
    }
    const Case stored = case_from(header);
    if (stored.variant != variant.name) {
      refuse("it is a case of {}, not of {}. Take its tensors one by one, as --input NAME=FILE",
             stored.variant, variant.name);
    }
    return stored.params;
  } catch (const InputError& error) {
    refuse("{}: {}", path_, error.what());
  }

  // safetensors has no scalars, so users put a descale there too.
  void add_descales_in_metadata(TensorMap& into) const {
    for (const auto& [key, text] : stored_.metadata) {
      const std::string name = schema_name(key);
      if (!name.ends_with("_descale")) {
        continue;
      }
      char* end = nullptr;
      const double value = std::strtod(text.c_str(), &end);
      if (text.empty() || *end != '\0') {
        refuse("{}: expected a number for '{}' in its metadata, found '{}'", path_, key, text);
      }
      if (!into.emplace(name, Tensor::from_values(DType::f32, {1}, {{value}})).second) {
        refuse("{}: tensor '{}' is given twice", path_, name);
      }
    }
  }

  // NAME=FILE takes one tensor and nothing else.
  void warn_of_unread(const Variant& variant, const std::string& taken, const Names& given) const {
    const TensorFile header{.metadata = stored_.metadata};
    Names held =
        holds_case(header) ? case_from(header).params.names() : params_in_metadata(variant).names();
    std::ranges::transform(names_, std::back_inserter(held), schema_name);
    std::erase_if(held, [&](const std::string& name) {
      return !is_parameter(variant, name) || contains(given, name);
    });
    std::ranges::sort(held);
    if (!held.empty()) {
      tell(
          fmt::format("warning: --input {0}={1} takes only '{0}', and not the file's {2}. Pass "
                      "--input {1} to read all of it",
                      taken, path_, join(held)));
    }
  }

  void add_to(Case& gathered, const std::string& stored_name, const std::string& name,
              bool bf16) const {
    if (!is_text(stored_name)) {
      load(stored_name, name, bf16, gathered.inputs);
      return;
    }
    const std::string& text = stored_.texts.at(stored_name);
    if (is_parameter(find_variant(gathered.variant), name)) {
      add_params(Params::from_assignments({name + "=" + text}), path_ + ":", gathered);
    } else if (name != "variant" || text != gathered.variant) {
      tell(fmt::format("warning: {}: ignored the string '{}', which is no parameter of {}", path_,
                       name, gathered.variant));
    }
  }

  Tensor as_stored(const std::string& stored_name) const {
    if (is_text(stored_name)) {
      refuse("{}: '{}' is a string, not a tensor", path_, stored_name);
    }
    return stored_.loaders.at(stored_name)(Opaque::refuse);
  }

  void load(const std::string& stored_name, const std::string& name, bool bf16,
            TensorMap& into) const {
    if (is_text(stored_name)) {
      refuse("{}: '{}' is a string, not a tensor", path_, name);
    }
    if (name == "attn_mask" || name == "attention_mask") {
      refuse(
          "{}: libraries disagree on what '{}' means. Name it `mask` if true means visible, or "
          "`bias` if it is added to the scores",
          path_, name);
    }
    Tensor tensor = stored_.loaders.at(stored_name)(bf16 ? Opaque::as_bf16 : Opaque::refuse);
    // PyTorch hands bf16 to NumPy only as a view of 16-bit integers.
    const bool holds_bits = tensor.dtype() == DType::u16 || tensor.dtype() == DType::i16;
    if (holds_bits && may_be_floating(name) && tensor.rank() > 0) {
      if (!bf16) {
        refuse(
            "{}: tensor '{}' holds 16-bit integers. If they are the bits of bf16, pass --dtype "
            "bf16",
            path_, name);
      }
      tensor = {DType::bf16, tensor.shape(), tensor.strides(), tensor.data(),
                std::make_shared<Tensor>(tensor)};
    }
    if (!into.emplace(name, tensor).second) {
      refuse("{}: tensor '{}' is given twice", path_, name);
    }
  }

 private:
  std::string path_;
  StoredTensors stored_;
  Names names_;
};

bool is_among(const std::string& path, const Names& arguments) {
  return std::ranges::any_of(arguments, [&](const std::string& text) {
    std::error_code absent;
    return fs::equivalent(path, parse_file_argument(text).path, absent);
  });
}

// "layers.1" must not take the weights of "layers.10".
std::string with_separator(const std::string& prefix) {
  const bool closed =
      prefix.empty() || std::ispunct(static_cast<unsigned char>(prefix.back())) != 0;
  return closed ? prefix : prefix + ".";
}

void add_whole_file(const Options& options, const std::string& path, const LooseFile& file,
                    Case& gathered) {
  const Variant& variant = find_variant(gathered.variant);
  const std::string prefix = with_separator(options.prefix);
  add_params(file.params_in_metadata(variant), path + ":", gathered);
  file.add_descales_in_metadata(gathered.inputs);
  // One dump may hold a call's inputs and its outputs.
  const bool holds_result = options.command == "run" || is_among(path, options.outputs);
  const bool is_checkpoint = std::ranges::any_of(file.names(), [&](const std::string& stored) {
    return stored.starts_with(prefix) || stored.find_first_of("./") != std::string::npos;
  });
  for (const std::string& stored : file.names()) {
    if (stored.starts_with(kCapturedPrefix)) {
      gathered.inputs[stored] = file.as_stored(stored);
      continue;
    }
    const bool has_prefix = stored.starts_with(prefix);
    const std::string name = schema_name(stored.substr(has_prefix ? prefix.size() : 0));
    const bool wanted =
        has_prefix || !is_checkpoint || is_layer_input(name) || is_parameter(variant, name);
    const bool is_answer = name.starts_with("expected.") || name.starts_with("budget.");
    if (wanted && !is_answer && !(holds_result && is_output(variant, name))) {
      file.add_to(gathered, stored, name, asks_for_bf16(options, name));
    }
  }
}

}  // namespace

void add_loose_inputs(const Options& options, Case& gathered) {
  const std::string prefix = with_separator(options.prefix);
  Names all_names;
  std::vector<std::pair<LooseFile, std::string>> picked_from;
  for (const std::string& text : options.inputs) {
    const FileArgument argument = parse_file_argument(text);
    const LooseFile file(argument.path);
    if (!argument.tensor.empty() || file.is_nameless()) {
      const std::string name = argument.tensor.empty() ? file.name_from_path() : argument.tensor;
      file.add_to(gathered, file.pick(name), name, asks_for_bf16(options, name));
      picked_from.emplace_back(file, name);
    } else {
      add_whole_file(options, argument.path, file, gathered);
      std::ranges::copy(file.names(), std::back_inserter(all_names));
    }
  }
  move_arrays_to_params(gathered);
  const Names given = gathered.params.merged(Params::from_assignments(options.params)).names();
  for (const auto& [file, name] : picked_from) {
    file.warn_of_unread(find_variant(gathered.variant), name, given);
  }
  const auto has_prefix = [&](const std::string& name) { return name.starts_with(prefix); };
  if (!prefix.empty() && std::ranges::none_of(all_names, has_prefix)) {
    refuse("--prefix: no tensor of an --input file starts with '{}'. Found: {}", prefix,
           first_names(all_names));
  }
}

// These names are the user's own, so they stay as they are spelled.
Params with_captured_files(const Params& params, const Options& options) {
  Params result = params;
  for (const std::string& text : options.captured) {
    const std::string path = parse_file_argument(text).path;
    const LooseFile file(path);
    TensorMap tensors;
    if (path != text || file.is_nameless()) {
      const std::string name =
          path != text ? text.substr(0, text.find('=')) : fs::path(path).stem().string();
      tensors[name] = file.as_stored(contains(file.names(), name) ? name : file.pick(name));
    } else {
      for (const std::string& name : file.names()) {
        tensors[name] = file.as_stored(name);
      }
    }
    result = with_captured_tensors(result, tensors);
  }
  if (!options.captured.empty() && !params.is_set(kScoreMod) && !params.is_set(kMaskMod)) {
    refuse("--captured needs --param score_mod=EXPRESSION or --param mask_mod=EXPRESSION");
  }
  return result;
}

Params fixed_params(const Options& options) {
  return with_captured_files(Params::from_assignments(options.params), options);
}

LooseResult read_loose_result(const Options& options, const Problem& problem,
                              const std::string& argument) {
  auto [tensor, path] = parse_file_argument(argument);
  const LooseFile file(path);
  if (tensor.empty() && file.is_nameless()) {
    const std::string stem = file.name_from_path();
    const Variant& variant = *problem.variant;
    tensor = is_output(variant, stem) || variant.updates_in_place(stem) ? stem : "out";
  }
  LooseResult result{path, {}, !tensor.empty()};
  const bool holds_inputs = is_among(path, options.inputs);
  for (const std::string& stored : result.named ? Names{file.pick(tensor)} : file.names()) {
    const std::string name = result.named ? tensor : schema_name(stored);
    if (!result.named && !holds_inputs && file.is_text(stored)) {
      tell(fmt::format("warning: {}: ignored the string '{}'. A result sets no parameter", path,
                       stored));
    } else if (result.named || !holds_inputs || is_output(*problem.variant, name)) {
      const bool bf16 = problem.storage == DType::bf16 || asks_for_bf16(options, name);
      file.load(stored, name, bf16, result.outputs);
    }
  }
  return result;
}

}  // namespace attncheck::cli
