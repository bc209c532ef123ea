#include "golden/manifest.h"

#include <openssl/sha.h>

#include <nlohmann/json.hpp>

#include <array>
#include <set>

#include "core/bytes.h"
#include "core/error.h"

namespace attncheck::golden {
namespace {

std::string text_in(const Params& item, const char* key) {
  if (!item.has(key) || !item.json().at(key).is_string()) {
    refuse("a vector has no string '{}': {}", key, item.describe());
  }
  return item.text(key);
}

Entry parse_entry(const nlohmann::json& json) {
  if (!json.is_object()) {
    refuse("expected an object for each vector, found {}", json.type_name());
  }
  const Params item(json);
  Entry entry{text_in(item, "id"), text_in(item, "file"), text_in(item, "sha256"),
              item.without("file").without("sha256")};
  for (const char* key : {"variant", "dtype", "contract", "exposes", "seed"}) {
    text_in(item, key);
  }
  const std::string name = file_name_of(entry.id);
  const bool is_plain = entry.id.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
  if (!is_plain || (entry.file != name && entry.file != fmt::format("{}/{}", kSetAside, name))) {
    refuse("vector '{}': expected a file of that name in this folder, found '{}'", entry.id,
           entry.file);
  }
  return entry;
}

}  // namespace

Params description_of(const Case& vector) {
  return vector.annotations.with_word("variant", vector.variant)
      .with_json("params", vector.params.json());
}

std::string file_name_of(const std::string& id) {
  return id + ".safetensors";
}

std::string sha256_of(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  std::string hex;
  for (const unsigned char byte : digest) {
    hex += fmt::format("{:02x}", byte);
  }
  return hex;
}

std::string to_manifest_text(const std::vector<Entry>& entries) {
  Names lines;
  for (const Entry& entry : entries) {
    // The id leads, for those who read it or its diff.
    const Params rest = entry.description.without("id")
                            .with_word("file", entry.file)
                            .with_word("sha256", entry.sha256);
    lines.push_back(R"({"id":)" + nlohmann::json(entry.id).dump() + "," +
                    rest.json().dump().substr(1));
  }
  return fmt::format("{{\"format\":{},\"vectors\":[\n{}\n]}}\n", kManifestFormat,
                     join(lines, ",\n"));
}

std::vector<Entry> parse_manifest(std::string_view text) {
  const Params manifest = Params::parse(text);
  if (!manifest.has("format") || manifest.json().at("format") != kManifestFormat) {
    refuse("manifest format: this release reads format {}, found {}", kManifestFormat,
           manifest.has("format") ? manifest.text("format") : "none");
  }
  if (!manifest.has("vectors") || !manifest.json().at("vectors").is_array() ||
      manifest.json().at("vectors").empty()) {
    refuse("it lists no vectors");
  }
  std::vector<Entry> entries;
  std::set<std::string> ids;
  for (const nlohmann::json& item : manifest.json().at("vectors")) {
    if (!ids.insert(entries.emplace_back(parse_entry(item)).id).second) {
      refuse("vector '{}' is listed twice", entries.back().id);
    }
  }
  return entries;
}

std::vector<Entry> read_manifest(const std::filesystem::path& folder) try {
  return parse_manifest(Bytes::map(folder / kManifestName).text());
} catch (const InputError& error) {
  refuse("{}: {}", (folder / kManifestName).string(), error.what());
}

}  // namespace attncheck::golden
