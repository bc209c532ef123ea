#include "core/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <ostream>

#include "core/atomic_file.h"
#include "core/error.h"
#include "core/params.h"

namespace attncheck {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// The limit of the format's own library.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr uint64_t kLengthBytes = sizeof(uint64_t);

// In the order of DType.
const Names kTypeNames = {"F64", "F32", "F16", "BF16", "I64", "I32", "I16",
                          "I8",  "U64", "U32", "U16",  "U8",  "BOOL"};

struct Mapping {
  std::shared_ptr<void> owner;
  uint64_t size = 0;

  std::byte* bytes() const { return static_cast<std::byte*>(owner.get()); }
  std::string_view text() const { return {static_cast<const char*>(owner.get()), size}; }
};

Mapping map_file(const std::filesystem::path& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error) {
    refuse("{}", error.message());
  }
  if (size < kLengthBytes) {
    refuse("truncated: {} bytes are too few for a safetensors file", size);
  }
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    refuse("{}", std::strerror(errno));
  }
  const int flags = MAP_PRIVATE | MAP_NORESERVE;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  close(descriptor);
  if (address == MAP_FAILED) {
    refuse("{}", std::strerror(errno));
  }
  return {std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); }), size};
}

uint64_t header_length(const Mapping& file) {
  if (file.text().starts_with("version https://git-lfs")) {
    refuse("this is a Git LFS pointer, not the data; fetch it with `git lfs pull`");
  }
  if (file.size > kLengthBytes && file.text()[kLengthBytes] != '{') {
    refuse("not a safetensors file: there is no JSON header");
  }
  uint64_t length = 0;
  std::memcpy(&length, file.bytes(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    refuse("a header of {} bytes is past the limit of {}", length, kMaxHeaderBytes);
  }
  if (length > file.size - kLengthBytes) {
    refuse("truncated: the header needs {} bytes, found {}", length, file.size - kLengthBytes);
  }
  return length;
}

struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  int64_t begin;
  int64_t end;
};

Shape sizes_in(const Json& description, const char* key) {
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
  };
  const auto list = description.find(key);
  if (list == description.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    refuse("'{}' must be a list of whole numbers from 0 to 2^63", key);
  }
  return list->get<Shape>();
}

Entry parse_entry(const std::string& name, const Json& description) try {
  const auto type = description.find("dtype");
  if (type == description.end() || !type->is_string()) {
    refuse("it has no dtype");
  }
  const auto known = std::find(kTypeNames.begin(), kTypeNames.end(), type->get<std::string>());
  if (known == kTypeNames.end()) {
    refuse("dtype {} is not supported. Supported: {}", type->dump(), join(kTypeNames));
  }
  const auto dtype = static_cast<DType>(known - kTypeNames.begin());
  const Shape shape = sizes_in(description, "shape");
  const Shape offsets = sizes_in(description, "data_offsets");
  const int64_t bytes = element_count(shape) * byte_size(dtype);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    refuse("{} {} needs {} bytes, but its offsets are {}", name_of(dtype), to_string(shape), bytes,
           to_string(offsets));
  }
  return {name, dtype, shape, offsets[0], offsets[1]};
} catch (const InputError& error) {
  refuse("tensor '{}': {}", name, error.what());
}

void require_exact_cover(std::vector<Entry>& entries, int64_t data_bytes) {
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      refuse("tensor '{}' starts at byte {}, expected {}: the data has a hole or an overlap",
             entry.name, entry.begin, covered);
    }
    covered = entry.end;
  }
  if (covered > data_bytes) {
    refuse("truncated: the tensors need {} bytes, found {}", covered, data_bytes);
  }
  if (covered < data_bytes) {
    refuse("{} bytes follow the last tensor", data_bytes - covered);
  }
}

Tensor tensor_at(const Entry& entry, std::byte* data, const Mapping& file) {
  if (reinterpret_cast<uintptr_t>(data) % byte_size(entry.dtype) == 0) {
    return {entry.dtype, entry.shape, row_major_strides(entry.shape), data, file.owner};
  }
  Tensor aligned = Tensor::zeros(entry.dtype, entry.shape);
  std::memcpy(aligned.data(), data, aligned.byte_count());
  return aligned;
}

Metadata parse_metadata(const Json& object) {
  const auto is_text = [](const Json& value) { return value.is_string(); };
  if (object.is_null()) {
    return {};
  }
  if (!object.is_object() || !std::all_of(object.begin(), object.end(), is_text)) {
    refuse("__metadata__ must map names to strings");
  }
  return object.get<Metadata>();
}

}  // namespace

TensorFile read_safetensors(const std::filesystem::path& path) try {
  const Mapping mapping = map_file(path);
  const uint64_t length = header_length(mapping);
  const Json header = parse_json(mapping.text().substr(kLengthBytes, length));
  TensorFile file;
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") {
      file.metadata = parse_metadata(item.value());
    } else {
      entries.push_back(parse_entry(item.key(), item.value()));
    }
  }
  const uint64_t data_start = kLengthBytes + length;
  require_exact_cover(entries, static_cast<int64_t>(mapping.size - data_start));
  for (const Entry& entry : entries) {
    std::byte* data = mapping.bytes() + data_start + entry.begin;
    file.tensors[entry.name] = tensor_at(entry, data, mapping);
  }
  return file;
} catch (const InputError& error) {
  refuse("{}: {}", path.string(), error.what());
}

void write_safetensors(const std::filesystem::path& path, const TensorFile& file) {
  // Widest first, so that every tensor is aligned with no padding, which the format forbids.
  std::vector<std::pair<std::string, Tensor>> ordered(file.tensors.begin(), file.tensors.end());
  std::stable_sort(ordered.begin(), ordered.end(), [](const auto& a, const auto& b) {
    return byte_size(a.second.dtype()) > byte_size(b.second.dtype());
  });
  Json header = Json::object();
  if (!file.metadata.empty()) {
    header["__metadata__"] = file.metadata;
  }
  int64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    header[name] = {{"dtype", kTypeNames[static_cast<size_t>(tensor.dtype())]},
                    {"shape", tensor.shape()},
                    {"data_offsets", {offset, offset + tensor.byte_count()}}};
    offset += tensor.byte_count();
  }
  std::string text = header.dump();
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const uint64_t length = text.size();
  write_whole(path, [&](std::ostream& stream) {
    stream.write(reinterpret_cast<const char*>(&length), kLengthBytes);
    stream << text;
    for (const auto& [name, tensor] : ordered) {
      stream.write(reinterpret_cast<const char*>(tensor.contiguous().data()), tensor.byte_count());
    }
  });
}

}  // namespace attncheck
