// What attncheck_gtest.h needs beyond GoogleTest.
#include <sys/wait.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

namespace attncheck::detail {
namespace {

// For a shell, and for the words of a worker's command.
std::string in_quotes(const std::string& word) {
  std::string text = "\"";
  for (const char letter : word) {
    const bool special = std::string_view("\"\\$`").find(letter) != std::string_view::npos;
    text += special ? std::string{'\\', letter} : std::string{letter};
  }
  return text + "\"";
}

}  // namespace

int check_test(const std::string& program, const std::string& test, const std::string& earlier,
               const std::vector<std::string>& options, std::string& text) {
  const std::string worker = "worker:ATTNCHECK_EARLIER=" + earlier + " " +
                             in_quotes(std::filesystem::read_symlink("/proc/self/exe")) +
                             " --gtest_filter=" + in_quotes(test);
  // The copy must run this very test, whatever shard it is in, and write no results of its own.
  std::string command =
      "unset GTEST_TOTAL_SHARDS GTEST_SHARD_INDEX GTEST_OUTPUT XML_OUTPUT_FILE "
      "TEST_PREMATURE_EXIT_FILE; GTEST_ALSO_RUN_DISABLED_TESTS=1 " +
      in_quotes(program) + " check --impl " + in_quotes(worker);
  bool names_report = false;
  for (const std::string& option : options) {
    command += " " + in_quotes(option);
    names_report = names_report || option.starts_with("--report");
  }
  command += names_report ? " 2>&1" : " --report '' 2>&1";
  // NOLINTNEXTLINE(bugprone-command-processor): every word is quoted.
  std::FILE* output = popen(command.c_str(), "re");
  if (output == nullptr) {
    text = "cannot run " + program;
    return -1;
  }
  for (int letter = std::fgetc(output); letter != EOF; letter = std::fgetc(output)) {
    text += static_cast<char>(letter);
  }
  const int status = pclose(output);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace attncheck::detail
