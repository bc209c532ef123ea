#pragma once

namespace attncheck {

// Starts the reason for skipping a case that earlier crashes or hangs keep from running. That rules
// out a pass, even where they broke only an optional promise.
inline constexpr const char* kGivenUp = "given up: ";

}  // namespace attncheck
