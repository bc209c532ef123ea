// From the command line's options to the gate's.
#pragma once

#include "properties/gate/gate.h"
#include "tools/cli/options.h"
#include "tools/cli/session.h"

namespace attncheck::cli {

GateOptions gate_options(const Options& options, Session& session);

}  // namespace attncheck::cli
