#include "core/schema.h"

namespace attncheck {

bool Dimension::is_length() const {
  return counts == Counts::tokens || counts == Counts::keys || counts == Counts::past_tokens ||
         counts == Counts::frames;
}

bool Dimension::may_be_empty() const {
  return is_length() || counts == Counts::batch_items || counts == Counts::lines ||
         counts == Counts::pages;
}

}  // namespace attncheck
