#include "golden/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <ostream>

#include "core/atomic_file.h"
#include "core/bytes.h"
#include "core/error.h"

namespace attncheck::golden {
namespace {

namespace fs = std::filesystem;

class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder)
      : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
    // Some network file systems have no locks, which is no reason to give up.
    flock(descriptor_, LOCK_EX);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { close(descriptor_); }

 private:
  int descriptor_;
};

bool is_taken(const fs::path& path) {
  return fs::exists(fs::symlink_status(path));
}

// We write no links, so a link is the user's whatever it points to.
bool holds(const fs::path& file, const Entry& entry) {
  return fs::is_regular_file(fs::symlink_status(file)) && fs::file_size(file) > 0 &&
         sha256_of(Bytes::map(file).text()) == entry.sha256;
}

// Changes to a folder. All that needs room is written first, beside the suite, so a full disk
// leaves the folder as it was.
class Changes {
 public:
  explicit Changes(const fs::path& folder) : staging_(folder / ".attncheck-new") {
    // A run that was killed has left it.
    fs::remove_all(staging_);
    fs::create_directory(staging_);
  }
  Changes(const Changes&) = delete;
  Changes& operator=(const Changes&) = delete;
  ~Changes() {
    std::error_code ignored;
    fs::remove_all(staging_, ignored);
  }

  void write(const fs::path& file, std::string_view bytes) {
    const fs::path staged =
        staging_ / fmt::format("{}-{}", steps_.size(), file.filename().string());
    write_whole(staged, [&](std::ostream& stream) { stream << bytes; });
    steps_.emplace_back([staged, target = fs::weakly_canonical(fs::absolute(file))] {
      fs::create_directories(target.parent_path());
      fs::rename(staged, target);
    });
  }

  void remove(const fs::path& path) {
    steps_.emplace_back([path] { fs::remove_all(path); });
  }

  // In the order of the calls.
  void apply() const {
    for (const auto& step : steps_) {
      step();
    }
  }

 private:
  fs::path staging_;
  std::vector<std::function<void()>> steps_;
};

std::vector<Entry> old_entries(const fs::path& folder) try {
  return is_taken(folder / kManifestName) ? read_manifest(folder) : std::vector<Entry>();
} catch (const InputError& error) {
  refuse("{}. It is not a manifest that can be replaced; move it, or choose another folder",
         error.what());
}

void require_only_our_files(const fs::path& folder, const std::vector<Entry>& old,
                            const Suite& suite) {
  for (const Entry& entry : suite.entries) {
    const fs::path file = folder / entry.file;
    const auto before = std::ranges::find(old, entry.id, &Entry::id);
    if (is_taken(file) && !holds(file, entry) && (before == old.end() || !holds(file, *before))) {
      refuse(
          "{} would be overwritten, but it is not a vector of the manifest there, or has been "
          "changed; move it, or choose another folder",
          file.string());
    }
  }
}

// Points the manifest to copies of the old vectors that are about to change or go, and removes the
// originals.
void set_aside(const fs::path& folder, std::vector<Entry>& old, const Suite& suite,
               Changes& changes) {
  std::vector<fs::path> originals;
  for (Entry& entry : old) {
    const fs::path file = folder / file_name_of(entry.id);
    const bool stays = std::ranges::count(suite.entries, entry.sha256, &Entry::sha256) > 0;
    if (!stays && holds(file, entry)) {
      entry.file = fmt::format("{}/{}", kSetAside, file_name_of(entry.id));
      changes.write(folder / entry.file, Bytes::map(file).text());
      originals.push_back(file);
    }
  }
  if (!originals.empty()) {
    changes.write(folder / kManifestName, to_manifest_text(old));
  }
  for (const fs::path& file : originals) {
    changes.remove(file);
  }
}

void replace_suite(const fs::path& folder, const Suite& suite) {
  const FolderLock lock(folder);
  std::vector<Entry> old = old_entries(folder);
  require_only_our_files(folder, old, suite);
  Changes changes(folder);
  set_aside(folder, old, suite, changes);
  for (size_t i = 0; i < suite.entries.size(); ++i) {
    if (!holds(folder / suite.entries[i].file, suite.entries[i])) {
      changes.write(folder / suite.entries[i].file, suite.files[i]);
    }
  }
  changes.write(folder / kManifestName, to_manifest_text(suite.entries));
  changes.remove(folder / kSetAside);
  changes.apply();
}

}  // namespace

void require_suite_folder(const fs::path& folder) {
  fs::path existing = fs::absolute(folder);
  while (!is_taken(existing)) {
    existing = existing.parent_path();
  }
  if (!fs::is_directory(existing)) {
    refuse("cannot write into {}: {} is not a folder", folder.string(), existing.string());
  }
  require_writable(existing / kManifestName);
  old_entries(folder);
}

void write_suite(const fs::path& folder, const Suite& suite) {
  std::vector<fs::path> new_folders;
  for (fs::path path = fs::absolute(folder); !is_taken(path); path = path.parent_path()) {
    new_folders.push_back(path);
  }
  try {
    fs::create_directories(folder);
    replace_suite(folder, suite);
  } catch (...) {
    for (const fs::path& path : new_folders) {
      std::error_code not_empty;
      fs::remove(path, not_empty);
    }
    throw;
  }
}

}  // namespace attncheck::golden
