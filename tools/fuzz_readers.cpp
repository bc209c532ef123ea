// The libFuzzer entry point for the file readers. tools/fuzz builds and runs it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/error.h"
#include "core/npy.h"
#include "core/npz.h"
#include "core/safetensors.h"

namespace {

using attncheck::Bytes;
using attncheck::Opaque;
using attncheck::StoredTensors;

// libzip takes a path.
std::string as_file(const Bytes& bytes) {
  static const int descriptor = memfd_create("npz", 0);
  const auto size = static_cast<ssize_t>(bytes.size);
  if (ftruncate(descriptor, size) != 0 || pwrite(descriptor, bytes.data, size, 0) != size) {
    std::abort();
  }
  return "/proc/self/fd/" + std::to_string(descriptor);
}

StoredTensors open_with(std::string_view reader, const Bytes& bytes) {
  if (reader == "npy") {
    return {{{"", [=](Opaque opaque) { return attncheck::parse_npy(bytes, opaque); }}}};
  }
  return reader == "npz" ? attncheck::open_npz(as_file(bytes))
                         : attncheck::parse_safetensors(bytes);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const reader = std::getenv("FUZZ_READER");
  // On the heap, where the sanitizer sees a read past the end.
  const Bytes bytes = Bytes::allocate(size);
  std::copy_n(reinterpret_cast<const std::byte*>(data), size, bytes.data);
  try {
    for (const auto& [name, load] : open_with(reader, bytes).loaders) {
      load(Opaque::as_bf16).values();
    }
  } catch (const attncheck::InputError&) {
    // A refusal is a right answer. Any other exception is a find.
  }
  return 0;
}
