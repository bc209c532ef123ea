// Each command returns the exit status, or throws InputError.
#pragma once

#include "tools/cli/options.h"

namespace attncheck::cli {

// Sets the program's own path and the Python that it starts, through which it can read .pt files.
void find_helpers(Options& options);

int check_command(const Options& options);
int probe_command(const Options& options);
int selftest_command(const Options& options);
int replay_command(const Options& options);
int compare_command(const Options& options);
int run_command(const Options& options);
int bench_command(const Options& options);
int report_command(const Options& options);
int golden_generate_command(const Options& options);
int golden_verify_command(const Options& options);
int list_command(const Options& options);

}  // namespace attncheck::cli
