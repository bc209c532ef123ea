// Making users' names and messages safe to show.
#pragma once

#include <string>
#include <string_view>

#include "core/names.h"

namespace attncheck {

// Valid UTF-8, with control characters other than newline and tab spelled out.
std::string printable(std::string_view text);

// The same, with newlines and tabs spelled out too.
std::string one_line(std::string_view text);

// Printable text for XML or HTML, between tags or in a quoted attribute.
std::string escape_markup(std::string_view text);

// The word, quoted if a POSIX shell would not take it as it is.
std::string shell_word(const std::string& word);

// "attncheck" and its arguments, ready to paste.
std::string command_line(const Names& arguments);

// Drops these options, each with its value.
Names without_options(const Names& arguments, const Names& options);

// The command that shows a result again, and leaves the report's files as they are.
std::string replay_line(const Names& arguments);

}  // namespace attncheck
