#include "core/atomic_file.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/error.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// Such as /dev/stdout, which renaming would destroy.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored));
}

void write_stream(const fs::path& file, const fs::path& shown,
                  const std::function<void(std::ostream&)>& write) {
  std::ofstream stream(file, std::ios::binary);
  write(stream);
  stream.close();
  if (!stream) {
    refuse("cannot write {}: {}", shown.string(), std::strerror(errno));
  }
}

}  // namespace

void require_writable(const fs::path& path) {
  if (is_stream(path)) {
    return;
  }
  if (path.empty() || fs::is_directory(path)) {
    refuse("cannot write '{}': expected the name of a file, not of a folder", path.string());
  }
  if (access(fs::absolute(path).parent_path().c_str(), W_OK) != 0) {
    refuse("cannot write {}: {}", path.string(), std::strerror(errno));
  }
}

void write_whole(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  require_writable(path);
  if (is_stream(path)) {
    write_stream(path, path, write);
    return;
  }
  static std::atomic<int> serial = 0;
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  const fs::path partial =
      target.parent_path() / fmt::format(".attncheck-{}-{}.partial", getpid(), serial++);
  try {
    write_stream(partial, path, write);
    fs::rename(partial, target);
  } catch (...) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

}  // namespace attncheck
