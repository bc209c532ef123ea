#include "reports/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "reports/json.h"

namespace attncheck {

std::string printable(std::string_view text) {
  const std::string valid = as_utf8(text);
  std::string result;
  for (size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<unsigned char>(valid[i]);
    const std::string_view rest = std::string_view(valid).substr(i);
    if (std::iscntrl(byte) != 0 && byte != '\n' && byte != '\t') {
      result += fmt::format("\\x{:02x}", byte);
    } else if (byte == 0xc2 && static_cast<unsigned char>(rest[1]) < 0xa0) {
      // U+0080 to U+009F, which some terminals obey as they do ESC.
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(valid[++i]));
    } else if (rest.starts_with("\uFFFE") || rest.starts_with("\uFFFF")) {
      // XML forbids these two.
      result += "\uFFFD";
      i += 2;
    } else {
      result += valid[i];
    }
  }
  return result;
}

std::string one_line(std::string_view text) {
  return join(split(join(split(printable(text), '\n'), "\\n"), '\t'), "\\t");
}

std::string escape_markup(std::string_view text) {
  constexpr std::string_view kSpecial = "&<>\"'";
  constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
  std::string result;
  for (const char letter : printable(text)) {
    const size_t place = kSpecial.find(letter);
    result += place == std::string_view::npos ? std::string(1, letter) : kEntities[place];
  }
  return result;
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./:=,+@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) {
    return word;
  }
  return "'" + join(split(word, '\''), R"('\'')") + "'";
}

std::string command_line(const Names& arguments) {
  std::string line = "attncheck";
  for (const std::string& argument : arguments) {
    line += " " + shell_word(argument);
  }
  return line;
}

Names without_options(const Names& arguments, const Names& options) {
  Names kept;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (contains(options, arguments[i])) {
      ++i;
    } else if (!contains(options, split(arguments[i], '=')[0])) {
      kept.push_back(arguments[i]);
    }
  }
  return kept;
}

std::string replay_line(const Names& arguments) {
  return command_line(without_options(arguments, {"--report", "--html", "--junit", "--markdown"}));
}

}  // namespace attncheck
