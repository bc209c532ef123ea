#include "tools/adapters/python.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

namespace attncheck::adapters {
namespace {

Descriptor open_archive() {
  Descriptor file(memfd_create("attncheck.zip", MFD_CLOEXEC));
  const std::string_view archive = python_archive();
  if (write(file.number(), archive.data(), archive.size()) != std::ssize(archive)) {
    throw std::bad_alloc();
  }
  return file;
}

}  // namespace

Launch python_launch(const std::string& module, const std::string& python) {
  static const Descriptor archive = open_archive();
  const std::string code = fmt::format(
      "import sys; sys.path.append('/proc/self/fd/{}'); from attncheck.{} import main; main()",
      kWorkerSocket + 1, module);
  // Unbuffered, so that what it printed before a crash is not lost.
  return {.command = {python.empty() ? "python3" : python, "-u", "-c", code},
          .descriptors = {archive.number()}};
}

}  // namespace attncheck::adapters
