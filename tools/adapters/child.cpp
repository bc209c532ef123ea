#include "tools/adapters/child.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "tools/adapters/janitor.h"

namespace attncheck::adapters {
namespace {

// Enough for an assertion's message or the end of a traceback.
constexpr size_t kTailBytes = 1200;
// All that a pipe holds.
constexpr size_t kPipeBytes = 65536;

std::vector<char*> pointers_to(const Names& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) {
    pointers.push_back(const_cast<char*>(word.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

Names environment_with(const Names& extra) {
  Names entries = extra;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('=') + 1);
    const auto sets_it = [&](const std::string& own) { return own.starts_with(name); };
    if (std::ranges::none_of(extra, sets_it)) {
      entries.emplace_back(text);
    }
  }
  return entries;
}

// posix_spawn_file_actions_addclosefrom_np does this, but needs a newer glibc than the wheel's.
void close_from(int lowest, posix_spawn_file_actions_t& actions) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    if (descriptor >= lowest) {
      posix_spawn_file_actions_addclose(&actions, descriptor);
    }
  }
}

}  // namespace

Names command_words(const std::string& command) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(command, ignored)) {
    return {std::filesystem::absolute(command).string()};
  }
  wordexp_t expanded;
  if (wordexp(command.c_str(), &expanded, WRDE_NOCMD) != 0) {
    refuse(
        "cannot read the command '{}'. It is split into words as in a shell, with quotes closed. "
        "For pipes, redirections or $(...), put it in a script",
        command);
  }
  Names words(expanded.we_wordv, expanded.we_wordv + expanded.we_wordc);
  wordfree(&expanded);
  if (words.empty()) {
    refuse("expected a command after the colon");
  }
  if (words[0].find('=') < words[0].find('/')) {
    words.insert(words.begin(), "env");
  }
  return words;
}

pid_t spawn(const Launch& launch, int output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDWR, 0);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_adddup2(&actions, output < 0 ? STDIN_FILENO : output, stream);
  }
  // Through copies above the targets, so that no descriptor overwrites the next.
  std::vector<Descriptor> copies;
  const int above = kWorkerSocket + static_cast<int>(launch.descriptors.size());
  for (const int descriptor : launch.descriptors) {
    const int target = kWorkerSocket + static_cast<int>(copies.size());
    copies.emplace_back(fcntl(descriptor, F_DUPFD_CLOEXEC, above));
    posix_spawn_file_actions_adddup2(&actions, copies.back().number(), target);
  }
  close_from(above, actions);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  pid_t pid = 0;
  const Names environment = environment_with(launch.environment);
  const int error =
      posix_spawnp(&pid, launch.command[0].c_str(), &actions, &attributes,
                   pointers_to(launch.command).data(), pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    refuse("cannot run {}: {}{}", launch.command[0], std::strerror(error),
           error == EACCES || error == ENOEXEC
               ? ". A script needs chmod +x and a #! line, or its interpreter in front"
               : "");
  }
  return pid;
}

std::string Ending::describe() const {
  return by_signal ? fmt::format("it crashed with signal {} ({})", code, strsignal(code))
                   : fmt::format("it exited with status {}", code);
}

Child::Child(const Launch& launch, const Janitor& janitor) : janitor_(janitor) {
  int ends[2] = {-1, -1};
  const bool opened = pipe2(ends, O_CLOEXEC) == 0;
  output_ = Descriptor(opened ? ends[0] : -1);
  const Descriptor write_end(ends[1]);
  fcntl(output_.number(), F_SETFL, O_NONBLOCK);
  pid_ = spawn(launch, write_end.number());
  janitor_.watch(std::to_string(pid_));
}

Child::~Child() {
  kill(-pid_, SIGKILL);
  // It may have left its group.
  kill(pid_, SIGKILL);
  janitor_.forget(std::to_string(pid_));
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool Child::poll(int descriptor, short events) {
  pollfd watched[] = {{descriptor, events, 0}, {output_.number(), POLLIN, 0}};
  // A process that has closed its output is about to end, and there is nothing left to wake us.
  const bool ending_now = descriptor < 0 && output_.number() < 0;
  ::poll(watched, std::size(watched), ending_now ? 1 : kPollMilliseconds);
  if (watched[1].revents != 0) {
    read_output();
  }
  return watched[0].revents != 0;
}

std::optional<Ending> Child::ending() const {
  // It is reaped only after its group is killed, so the group's number cannot pass to another.
  siginfo_t info = {};
  waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT);
  if (info.si_pid == 0) {
    return std::nullopt;
  }
  return Ending{info.si_code != CLD_EXITED, info.si_status};
}

std::optional<Ending> Child::ending_within(double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (!ending() && std::chrono::steady_clock::now() < deadline) {
    poll();
  }
  return ending();
}

void Child::read_output() {
  std::string text(kPipeBytes, '\0');
  const ssize_t size = read(output_.number(), text.data(), text.size());
  if (size == 0) {
    output_ = Descriptor();
  }
  text.resize(std::max<ssize_t>(size, 0));
  if (echoes_) {
    std::fwrite(text.data(), 1, text.size(), stderr);
  }
  tail_ += text;
  tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));
}

std::string Child::take_output() {
  read_output();
  return std::exchange(tail_, "");
}

}  // namespace attncheck::adapters
