#include "properties/generators/edges.h"

namespace attncheck {

const Names& edge_names() {
  static const Names kNames = {"negative-scale", "lowest-bias",   "huge-values",
                               "tiny-values",    "huge-keys",     "outlier-channels",
                               "zero-rows",      "long-keys",     "channel-decay",
                               "far-positions",  "tiny-grad-out", "huge-grad-out"};
  return kNames;
}

}  // namespace attncheck
