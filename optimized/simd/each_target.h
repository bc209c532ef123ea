// A fixture that runs a test on each instruction set that this machine has.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "optimized/simd/tiles/tiles.h"

namespace attncheck::simd {

class EachTarget : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(target_name(), hwy::TargetName(GetParam()));
  }

  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

inline auto machine_targets() {
  return ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets());
}

inline std::string name_of_target(const ::testing::TestParamInfo<int64_t>& info) {
  return hwy::TargetName(info.param);
}

}  // namespace attncheck::simd
