// Putting a suite into a folder, beside whatever else is there.
#pragma once

#include <filesystem>

#include "golden/generate.h"

namespace attncheck::golden {

// Refuses now what write_suite would refuse whatever the suite.
void require_suite_folder(const std::filesystem::path& folder);

// Replaces the suite in the folder, if any. At every moment the manifest there lists a whole suite,
// the old one or the new. Refuses, before it writes anything, to overwrite a file that is in
// neither. If the disk fills up, the folder stays as it was.
void write_suite(const std::filesystem::path& folder, const Suite& suite);

}  // namespace attncheck::golden
