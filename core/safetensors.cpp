#include "core/safetensors.h"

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
const Names kTypeNames = {"F64",  "F32",     "F16",     "BF16",        "I64",        "I32",
                          "I16",  "I8",      "U64",     "U32",         "U16",        "U8",
                          "BOOL", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"};

uint64_t header_length(const Bytes& file) {
  if (file.size <= kLengthBytes) {
    refuse("truncated: {} bytes are too few for a safetensors file", file.size);
  }
  if (!is_safetensors(file)) {
    refuse("not a safetensors file: there is no JSON header");
  }
  uint64_t length = 0;
  std::memcpy(&length, file.data, kLengthBytes);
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
  std::string type;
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
  const Shape offsets = sizes_in(description, "data_offsets");
  if (offsets.size() != 2 || offsets[1] < offsets[0]) {
    refuse("expected a start and an end as its offsets, found {}", to_string(offsets));
  }
  return {name, type->get<std::string>(), sizes_in(description, "shape"), offsets[0], offsets[1]};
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

// A checkpoint may hold types that are unknown here, in tensors that nobody asks for.
Tensor load(Entry entry, const Bytes& file, uint64_t data_start) {
  // MXFP4's elements and scales are taken as the bytes that they are.
  if (entry.type == "F4" && !entry.shape.empty()) {
    entry.shape.back() /= 2;
  }
  entry.type = entry.type == "F4" || entry.type == "F8_E8M0" ? "U8" : entry.type;
  const auto known = std::find(kTypeNames.begin(), kTypeNames.end(), entry.type);
  if (known == kTypeNames.end()) {
    refuse("dtype \"{}\" is not supported. Supported: {}", entry.type, join(kTypeNames));
  }
  const auto dtype = static_cast<DType>(known - kTypeNames.begin());
  const int64_t bytes = element_count(entry.shape) * byte_size(dtype);
  if (entry.end - entry.begin != bytes) {
    refuse("{} {} needs {} bytes, but its offsets are [{},{}]", name_of(dtype),
           to_string(entry.shape), bytes, entry.begin, entry.end);
  }
  return file.tensor_at(data_start + entry.begin, dtype, entry.shape);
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

bool is_safetensors(const Bytes& file) {
  return file.size > kLengthBytes && file.text()[kLengthBytes] == '{';
}

StoredTensors parse_safetensors(const Bytes& file) {
  const uint64_t length = header_length(file);
  const Json header = parse_json(file.text().substr(kLengthBytes, length));
  StoredTensors stored;
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") {
      stored.metadata = parse_metadata(item.value());
    } else {
      entries.push_back(parse_entry(item.key(), item.value()));
    }
  }
  const uint64_t data_start = kLengthBytes + length;
  require_exact_cover(entries, static_cast<int64_t>(file.size - data_start));
  for (const Entry& entry : entries) {
    stored.loaders[entry.name] = [=](Opaque) { return load(entry, file, data_start); };
  }
  return stored;
}

TensorFile read_safetensors(const std::filesystem::path& path) {
  const StoredTensors stored = open_tensor_file(path);
  TensorFile file{.metadata = stored.metadata};
  for (const auto& [name, load_tensor] : stored.loaders) {
    file.tensors[name] = load_tensor(Opaque::refuse);
  }
  return file;
}

void write_safetensors(std::ostream& stream, const TensorFile& file) {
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
  stream.write(reinterpret_cast<const char*>(&length), kLengthBytes);
  stream << text;
  for (const auto& [name, tensor] : ordered) {
    stream.write(reinterpret_cast<const char*>(tensor.contiguous().data()), tensor.byte_count());
  }
}

void write_safetensors(const std::filesystem::path& path, const TensorFile& file) {
  write_whole(path, [&](std::ostream& stream) { write_safetensors(stream, file); });
}

}  // namespace attncheck
