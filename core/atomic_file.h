#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>

namespace attncheck {

// Writes beside `path` and renames, so the file appears whole or stays as it was.
void write_whole(const std::filesystem::path& path,
                 const std::function<void(std::ostream&)>& write);

// Refuses now a path that write_whole would refuse after the work is done.
void require_writable(const std::filesystem::path& path);

}  // namespace attncheck
