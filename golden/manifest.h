// The list of a suite's vectors. docs/golden.md describes the format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/case.h"

namespace attncheck::golden {

inline constexpr int kManifestFormat = 1;
inline constexpr const char* kManifestName = "manifest.json";
// While a suite is being replaced, its manifest points to copies in this folder.
inline constexpr const char* kSetAside = ".attncheck-old";

struct Entry {
  std::string id;
  std::string file;  // relative to the manifest
  std::string sha256;
  Params description;  // what the vector's own metadata says
};

Params description_of(const Case& vector);
std::string file_name_of(const std::string& id);
std::string sha256_of(std::string_view bytes);

// One vector a line.
std::string to_manifest_text(const std::vector<Entry>& entries);
std::vector<Entry> parse_manifest(std::string_view text);

// Its errors name the file. No entry can point outside the folder.
std::vector<Entry> read_manifest(const std::filesystem::path& folder);

}  // namespace attncheck::golden
