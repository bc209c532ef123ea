// From the codes of a quantized cache to floats.
#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/codes.cpp"
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

using Bytes = hn::Rebind<int8_t, Floats>;
using Shorts = hn::Rebind<int16_t, Floats>;

// Highway's portable conversion from f16 knows no NaN, so those targets take the scalar loops.
constexpr bool kWidensHalves = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;

// The f16 whose bits are an e4m3's, moved into place, is smaller by this much.
constexpr float kE4m3OverF16 = 256;
constexpr int64_t kBlockChannels = 32;
constexpr int64_t kBlockBytes = 2 + kBlockChannels;

HWY_INLINE Vector from_halves(hn::Vec<Shorts> bits) {
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

// The shift leaves a copy of the sign in the exponent's top bit. Adding one step carries into that
// bit just for NaN, so the exclusive or sets it for NaN and clears it otherwise.
HWY_INLINE void widen_e4m3(const int8_t* codes, int64_t channels, float descale, float* to) {
  int64_t i = 0;
  for (; kWidensHalves && i + kWidth <= channels; i += kWidth) {
    const auto bits = hn::ShiftLeft<7>(hn::PromoteTo(Shorts(), hn::LoadU(Bytes(), codes + i)));
    const auto top = hn::And(bits + hn::Set(Shorts(), 0x80), hn::Set(Shorts(), 0x4000));
    store(from_halves(hn::Xor(bits, top)) * splat(kE4m3OverF16) * splat(descale), to + i);
  }
  for (; i < channels; ++i) {
    const int bits = codes[i] * (1 << 7);
    to[i] = from_f16_bits(bits ^ ((bits + 0x80) & 0x4000)) * kE4m3OverF16 * descale;
  }
}

HWY_INLINE int16_t scale_bits(const int8_t* block) {
  int16_t bits = 0;
  std::memcpy(&bits, block, sizeof bits);
  return bits;
}

// A code times its block's scale is exact.
template <bool kHasDescale>
HWY_INLINE void widen_q8_0(const int8_t* block, int64_t channels, float descale, float* to) {
  int64_t first = 0;
  for (; kWidensHalves && first + kBlockChannels <= channels; first += kBlockChannels) {
    const Vector scale = from_halves(hn::Set(Shorts(), scale_bits(block)));
    ATTNCHECK_UNROLL for (int64_t i = 0; i < kBlockChannels; i += kWidth) {
      const auto codes =
          hn::PromoteTo(hn::RebindToSigned<Floats>(), hn::LoadU(Bytes(), block + 2 + i));
      const Vector values = hn::ConvertTo(Floats(), codes) * scale;
      store(kHasDescale ? values * splat(descale) : values, to + first + i);
    }
    block += kBlockBytes;
  }
  for (; first < channels; first += kBlockChannels, block += kBlockBytes) {
    const float scale = from_f16_bits(scale_bits(block));
    for (int64_t i = 0; i < std::min(kBlockChannels, channels - first); ++i) {
      to[first + i] = static_cast<float>(block[2 + i]) * scale * descale;
    }
  }
}

}  // namespace

void widen_codes(DType type, std::span<const std::byte* const> rows, int64_t channels,
                 float descale, Target to) {
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const auto* codes = reinterpret_cast<const int8_t*>(rows[row]);
    if (type == DType::e4m3) {
      widen_e4m3(codes, channels, descale, to[row]);
    } else if (descale == 1) {
      widen_q8_0<false>(codes, channels, descale, to[row]);
    } else {
      widen_q8_0<true>(codes, channels, descale, to[row]);
    }
  }
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::simd {

HWY_EXPORT(widen_codes);

void widen_codes(DType type, std::span<const std::byte* const> rows, int64_t channels,
                 float descale, Target to) {
  HWY_DYNAMIC_DISPATCH(widen_codes)(type, rows, channels, descale, to);
}

}  // namespace attncheck::simd
#endif
