#include "properties/generators/capacity.h"

namespace attncheck {

Capacity::Capacity(DType storage, bool large) {
  // --large then holds 32,768² scores of two heads, or 131,072 keys of 8 heads of 128.
  const double factor = (storage == DType::f64 ? 0.5 : 1) * (large ? 16 : 1);
  // 256 MiB in f32, which leaves room for the copies that masking and exp make.
  scores = factor * 0x1p26 * (large ? 2 : 1);
  // 572 MiB, which is 128 heads of latent attention on just over 1,024 keys.
  repeated_keys = factor * 1.5e8;
  // 16,384 keys and values of 8 heads of 128, and an eighth more for the other inputs.
  inputs = factor * 0x1.2p25;
  // A verdict holds about 100 bytes for each.
  outputs = factor * 0x1.2p23 / (large ? 4 : 1);
}

void require_room(std::string_view what, double count, double most, bool large) {
  if (count > most) {
    throw TooLarge(fmt::format("it takes {:.0f} {}, past the limit of {:.0f}{}", count, what, most,
                               large ? "" : " that holds without --large"));
  }
}

}  // namespace attncheck
