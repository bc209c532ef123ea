#include "tools/adapters/janitor.h"

#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "tools/adapters/child.h"

namespace attncheck::adapters {

Janitor::Janitor(const std::string& program) {
  auto [ours, theirs] = socket_pair();
  pid_ = spawn({.command = {program, kJanitorFlag}, .descriptors = {theirs.number()}}, -1);
  socket_ = std::move(ours);
}

Janitor::~Janitor() {
  socket_ = Descriptor();
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void Janitor::tell(const std::string& line) const {
  const std::lock_guard lock(mutex_);
  try {
    send_message(socket_.number(), line);
  } catch (const ChannelClosed&) {
    // Somebody has killed it, which is no reason to lose the verdict.
  }
}

int janitor_main() {
  // A job that is cancelled may send this to all of its processes at once.
  std::signal(SIGTERM, SIG_IGN);
  // In this order, groups come before folders, which they may still be writing to.
  std::set<std::string, std::greater<>> items;
  try {
    for (;;) {
      const std::string line = receive_message(kWorkerSocket).header;
      if (line.starts_with('+')) {
        items.insert(line.substr(1));
      } else {
        items.erase(line.substr(1));
      }
    }
  } catch (const ChannelClosed&) {
    for (const std::string& item : items) {
      std::error_code ignored;
      if (item.starts_with('/')) {
        std::filesystem::remove_all(item, ignored);
      } else {
        kill(-std::stoi(item), SIGKILL);
      }
    }
  }
  return 0;
}

}  // namespace attncheck::adapters
