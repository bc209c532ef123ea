#include "core/npz.h"

#include <zip.h>

#include <list>
#include <optional>

#include "core/atomic_file.h"
#include "core/error.h"
#include "core/npy.h"

namespace attncheck {
namespace {

// Of the compressed members, and of those that are read. In f32, q, k, v and out of 64 heads of
// 128 at 131,072 tokens come to 16 GiB.
constexpr uint64_t kMaxExpandedBytes = uint64_t{20} << 30;
// Deflate cannot do better, so a member that claims more is damaged.
constexpr uint64_t kBestCompression = 1032;
// 2000-01-02, so that equal tensors give equal archives.
constexpr time_t kMemberTime = 946'771'200;

using Zip = std::unique_ptr<zip_t, decltype(&zip_discard)>;

Zip open_zip(const std::filesystem::path& path, int flags, std::string_view failure) {
  int code = 0;
  Zip zip(zip_open(path.c_str(), flags, &code), zip_discard);
  if (!zip) {
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    const std::string cause = zip_error_strerror(&error);
    zip_error_fini(&error);
    refuse("{}: {}", failure, cause);
  }
  return zip;
}

struct Archive {
  Zip zip;
  uint64_t file_size;
  uint64_t expanded = 0;

  Tensor load(const zip_stat_t& member, Opaque opaque) {
    if (member.size > kMaxExpandedBytes - expanded) {
      refuse("it expands to {} bytes, which is past the limit of {} for one archive", member.size,
             kMaxExpandedBytes);
    }
    if (member.comp_method != ZIP_CM_STORE && member.comp_method != ZIP_CM_DEFLATE) {
      refuse("zip method {} is not supported; save it with np.savez or np.savez_compressed",
             member.comp_method);
    }
    if (member.comp_size > file_size || member.size > member.comp_size * kBestCompression) {
      refuse("damaged: {} stored bytes cannot give {}", member.comp_size, member.size);
    }
    // The header first, so that nothing big is unpacked only to be refused.
    if (member.size > 2 * kMaxNpyHeaderBytes) {
      check_npy(read(member, 2 * kMaxNpyHeaderBytes), member.size, opaque);
    }
    expanded += member.size;
    return parse_npy(read(member, member.size), opaque);
  }

  std::optional<std::string> text_of(const zip_stat_t& member) const try {
    return member.size <= kMaxNpyTextBytes ? npy_text(read(member, member.size)) : std::nullopt;
  } catch (const InputError&) {
    // Loading it says what is wrong, if anyone asks for it.
    return std::nullopt;
  }

  Bytes read(const zip_stat_t& member, uint64_t size) const {
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen_index(zip.get(), member.index, 0), zip_fclose);
    if (!file) {
      refuse("{}", zip_strerror(zip.get()));
    }
    Bytes bytes = Bytes::allocate(size);
    uint64_t filled = 0;
    while (filled < size) {
      const int64_t count = zip_fread(file.get(), bytes.data + filled, size - filled);
      if (count <= 0) {
        break;
      }
      filled += count;
    }
    // libzip compares the checksum when a read meets the end.
    char extra = 0;
    if (filled < size || (size == member.size && zip_fread(file.get(), &extra, 1) != 0)) {
      const bool reported = zip_error_code_zip(zip_file_get_error(file.get())) != ZIP_ER_OK;
      refuse("damaged: {}", reported ? zip_file_strerror(file.get()) : "not of its stated size");
    }
    return bytes;
  }
};

}  // namespace

StoredTensors open_npz(const std::filesystem::path& path) {
  const auto archive = std::make_shared<Archive>(
      Archive{open_zip(path, ZIP_RDONLY, "truncated or damaged .npz archive"),
              std::filesystem::file_size(path)});
  StoredTensors stored;
  const int64_t count = zip_get_num_entries(archive->zip.get(), 0);
  uint64_t room = kMaxExpandedBytes;
  for (int64_t index = 0; index < count; ++index) {
    zip_stat_t member;
    if (zip_stat_index(archive->zip.get(), index, 0, &member) != 0) {
      refuse("damaged: {}", zip_strerror(archive->zip.get()));
    }
    const std::string_view name = member.name;
    if (name.ends_with("data.pkl")) {
      return open_pytorch_file(path);
    }
    // Archivers add folders and notes of their own, and macOS a shadow of each file.
    if (!name.ends_with(".npy") || name.starts_with("__MACOSX/")) {
      continue;
    }
    const uint64_t unpacked = member.comp_method == ZIP_CM_STORE ? 0 : member.size;
    if (unpacked > room) {
      refuse("its compressed arrays expand past the limit of {} bytes", kMaxExpandedBytes);
    }
    room -= unpacked;
    const std::string key(name.substr(0, name.rfind('.')));
    if (stored.loaders.contains(key) || stored.texts.contains(key)) {
      refuse("the archive holds '{}' twice", name);
    }
    if (const auto text = archive->text_of(member)) {
      stored.texts[key] = *text;
    } else {
      stored.loaders[key] = [=](Opaque opaque) { return archive->load(member, opaque); };
    }
  }
  if (stored.loaders.empty() && stored.texts.empty()) {
    refuse("this zip archive holds no .npy arrays");
  }
  return stored;
}

void write_npz(const std::filesystem::path& path, const TensorMap& tensors) {
  require_writable(path);
  const std::string failure = "cannot write " + path.string();
  // libzip writes beside the file and renames it when the archive is closed.
  Zip zip = open_zip(path, ZIP_CREATE | ZIP_TRUNCATE, failure);
  std::list<std::string> members;
  for (const auto& [name, tensor] : tensors) {
    const std::string& bytes = members.emplace_back(to_npy(tensor));
    zip_source_t* source = zip_source_buffer(zip.get(), bytes.data(), bytes.size(), 0);
    const int64_t index = zip_file_add(zip.get(), (name + ".npy").c_str(), source, 0);
    if (index < 0) {
      zip_source_free(source);
      refuse("{}: {}", failure, zip_strerror(zip.get()));
    }
    zip_set_file_compression(zip.get(), index, ZIP_CM_STORE, 0);
    zip_file_set_mtime(zip.get(), index, kMemberTime, 0);
  }
  if (zip_close(zip.get()) != 0) {
    refuse("{}: {}", failure, zip_strerror(zip.get()));
  }
  // Closing has freed it.
  std::ignore = zip.release();
}

}  // namespace attncheck
