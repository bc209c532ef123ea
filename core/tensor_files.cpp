#include "core/tensor_files.h"

#include <ostream>

#include "core/atomic_file.h"
#include "core/error.h"
#include "core/npy.h"
#include "core/npz.h"
#include "core/safetensors.h"

namespace attncheck {
namespace {

// How they start, and what to do about them.
constexpr std::pair<std::string_view, std::string_view> kOtherFiles[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the data; fetch it with `git lfs pull`"},
    {"\x1f\x8b", "compressed with gzip; unpack it first"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
    {"\x89HDF", "an HDF5 file; save the arrays with np.savez"},
    {"GGUF", "a GGUF file; save the tensors as safetensors or with np.savez"},
    {"<", "a web page, as a failed download leaves; fetch the file again"},
    {"{", "JSON, not tensors. If it is a checkpoint's index, pass each shard as an --input"}};

PyTorchReader pytorch_reader;

StoredTensors open_by_content(const std::filesystem::path& path) {
  const Bytes file = Bytes::map(path);
  if (const auto text = npy_text(file)) {
    return {.texts = {{"", *text}}};
  }
  if (is_npy(file)) {
    return {{{"", [file](Opaque opaque) { return parse_npy(file, opaque); }}}};
  }
  if (file.text().starts_with("PK\3\4") || file.text().starts_with("PK\5\6")) {
    return open_npz(path);
  }
  if (is_safetensors(file)) {
    return parse_safetensors(file);
  }
  // The opcode with which every pickle since protocol 2 starts.
  if (file.text().starts_with('\x80')) {
    return open_pytorch_file(path);
  }
  for (const auto& [start, advice] : kOtherFiles) {
    if (file.text().starts_with(start)) {
      refuse("this is {}", advice);
    }
  }
  refuse(
      "not a .safetensors, .npy or .npz file, or one truncated to {} bytes. Text and raw bytes "
      "hold no shape and type: save the array with np.save",
      file.size);
}

}  // namespace

StoredTensors open_tensor_file(const std::filesystem::path& path) try {
  StoredTensors stored = open_by_content(path);
  for (auto& entry : stored.loaders) {
    const std::string& name = entry.first;
    const std::string where = path.string() + (name.empty() ? "" : ": tensor '" + name + "'");
    entry.second = [where, load = entry.second](Opaque opaque) {
      try {
        return load(opaque);
      } catch (const InputError& error) {
        refuse("{}: {}", where, error.what());
      }
    };
  }
  return stored;
} catch (const InputError& error) {
  refuse("{}: {}", path.string(), error.what());
}

void set_pytorch_reader(PyTorchReader reader) {
  pytorch_reader = std::move(reader);
}

StoredTensors open_pytorch_file(const std::filesystem::path& path) {
  if (!pytorch_reader) {
    refuse(
        "this is a PyTorch file or another pickle, which only Python can read. Run the same "
        "command "
        "as `python -m attncheck`, or save the tensors with safetensors.torch.save_file");
  }
  return pytorch_reader(path);
}

void write_result_file(const std::filesystem::path& path, const TensorMap& outputs) {
  if (path.extension() == ".npz") {
    write_npz(path, outputs);
  } else if (path.extension() == ".npy") {
    if (!outputs.contains("out")) {
      refuse(
          "{}: a .npy file holds only `out`, and this result has none. Write .npz or .safetensors",
          path.string());
    }
    write_whole(path, [&](std::ostream& stream) { stream << to_npy(outputs.at("out")); });
  } else {
    write_safetensors(path, {outputs});
  }
}

}  // namespace attncheck
