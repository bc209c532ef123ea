#include "core/case.h"

#include <gtest/gtest.h>

#include <fstream>

#include "core/atomic_file.h"
#include "core/problem.h"
#include "core/testing.h"

namespace attncheck {
namespace {

using testing::refused;

class CaseFile : public ::testing::Test {
 protected:
  void write_raw(const std::string& header, const std::string& data) const {
    const uint64_t length = header.size();
    std::ofstream stream(file, std::ios::binary);
    stream.write(reinterpret_cast<const char*>(&length), sizeof length);
    stream << header << data;
  }

  testing::ScratchFolder folder;
  std::filesystem::path file = folder.path() / "a case.safetensors";
};

TEST_F(CaseFile, KeepsTensorsParametersAndForeignMetadata) {
  Case saved = testing::softmax_case(DType::bf16, 2, 3, 5, 3, R"({"scale": 0.1})");
  saved.inputs["k"] = saved.inputs["k"].swap_axes(2, 3);
  saved.inputs["mask"] = Tensor::zeros(DType::boolean, {5});
  saved.expected["out"] = testing::noise(DType::f64, {1, 2, 3, 3}, 4);
  saved.metadata["origin"] = "a test";
  save_case(file, saved);

  const Case loaded = load_case(file);
  EXPECT_EQ(loaded.params.real("scale"), 0.1);
  EXPECT_EQ(loaded.metadata, saved.metadata);
  EXPECT_TRUE(same_bits(loaded.expected.at("out"), saved.expected["out"]));
  for (const auto& [name, tensor] : saved.inputs) {
    EXPECT_TRUE(same_bits(loaded.inputs.at(name), tensor)) << name;
  }
}

TEST_F(CaseFile, RefusesEveryTruncation) {
  save_case(file, testing::softmax_case(DType::f32, 1, 2, 2, 2));
  for (auto size = std::filesystem::file_size(file); size-- > 0;) {
    std::filesystem::resize_file(file, size);
    ASSERT_TRUE(refused([&] { load_case(file); }, "truncated")) << size;
  }
}

TEST_F(CaseFile, ReadsUnalignedTensors) {
  write_raw(R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
            R"("b":{"dtype":"F32","shape":[],"data_offsets":[1,5]}})",
            std::string("\x07\0\0\xc0\x3f", 5));
  EXPECT_EQ(read_safetensors(file).tensors.at("b").at({}), 1.5);
}

TEST_F(CaseFile, NamesWhatIsWrongWithAHeader) {
  const std::pair<std::string, std::string> headers[] = {
      {R"({"q":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,4]}})", "limit"},
      {R"({"q":{"dtype":"F32","shape":[-1],"data_offsets":[0,4]}})", "'shape'"},
      {R"({"q":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}})", "needs 8 bytes"},
      {R"({"q":{"dtype":"C64","shape":[0],"data_offsets":[0,4]}})", "C64"},
      {R"({"q":{"dtype":"F16","shape":[1],"data_offsets":[2,4]}})", "hole"},
      {R"({"q":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})", "not a case"},
      {"{\"q\":" + std::string(100000, '['), "nested"}};
  for (const auto& header : headers) {
    write_raw(header.first, "1234");
    EXPECT_TRUE(refused([&] { validate(load_case(file)); }, header.second));
  }
}

TEST_F(CaseFile, RefusesALaterFormat) {
  write_safetensors(file, {{}, {{"attncheck", R"({"format": 2, "variant": "softmax"})"}}});
  EXPECT_TRUE(refused([&] { load_case(file); }, "found 2"));
}

TEST_F(CaseFile, AFailedWriteLeavesTheOldFileAndNothingElse) {
  save_case(file, testing::softmax_case(DType::f32, 1, 2, 2, 2));
  const auto fail_midway = [](std::ostream& stream) {
    stream << "half";
    refuse("no space");
  };
  EXPECT_TRUE(refused([&] { write_whole(file, fail_midway); }, "no space"));
  EXPECT_EQ(load_case(file).variant, "softmax");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace attncheck
