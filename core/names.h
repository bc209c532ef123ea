// Helpers for messages about names that the user typed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attncheck {

using Names = std::vector<std::string>;

bool contains(const Names& names, std::string_view name);

std::string join(const Names& names, std::string_view separator = ", ");

// The known name that `typed` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest_name(std::string_view typed, const Names& known);

// Throws "unknown KIND 'typed'", with the nearest name and the known ones.
[[noreturn]] void refuse_unknown(std::string_view kind, std::string_view typed, const Names& known);

Names split(std::string_view text, char separator);

// Digits alone, giving a number up to 2^53.
std::optional<int64_t> parse_count(std::string_view text);

}  // namespace attncheck
