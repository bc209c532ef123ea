// The libFuzzer entry point for the file readers. tools/fuzz builds and runs it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <string>

#include "core/error.h"
#include "core/expressions/domain.h"
#include "core/expressions/reader.h"
#include "core/npy.h"
#include "core/npz.h"
#include "core/problem.h"
#include "golden/manifest.h"
#include "reports/baseline.h"
#include "reports/json.h"
#include "reports/merge.h"
#include "reports/views.h"

namespace attncheck {
namespace {

// For the readers that take a path.
std::string as_file(const Bytes& bytes) {
  static const int descriptor = memfd_create("input", 0);
  const auto size = static_cast<ssize_t>(bytes.size);
  if (ftruncate(descriptor, size) != 0 || pwrite(descriptor, bytes.data, size, 0) != size) {
    std::abort();
  }
  return "/proc/self/fd/" + std::to_string(descriptor);
}

TensorFile load_all(const StoredTensors& stored) {
  TensorFile file{.metadata = stored.metadata};
  for (const auto& [name, load] : stored.loaders) {
    file.tensors[name] = load(Opaque::as_bf16);
    file.tensors[name].values();
  }
  return file;
}

void fuzz_npy(const Bytes& bytes) {
  parse_npy(bytes, Opaque::as_bf16).values();
}

void fuzz_npz(const Bytes& bytes) {
  load_all(open_npz(as_file(bytes)));
}

void fuzz_safetensors(const Bytes& bytes) {
  validate(case_from(load_all(parse_safetensors(bytes))));
}

void fuzz_expression(const Bytes& bytes) {
  static const Params params = with_captured_tensors(
      {}, {{"slopes", Tensor::from_values(DType::f32, {2}, {{0.5, -INFINITY}})},
           {"ids", Tensor::from_values(DType::i64, {5}, {{0, 1, -2, 4, 9}})},
           {"seen", Tensor::zeros(DType::boolean, {2, 3})},
           {"none", Tensor::zeros(DType::f64, {0})},
           {"one", Tensor::zeros(DType::bf16, {})}});
  using expressions::Purpose;
  const bool has_score = bytes.text().find("score") != std::string_view::npos;
  const Purpose purpose = has_score ? Purpose::score_mod : Purpose::mask_mod;
  survey(read_expression(bytes.text(), purpose, params.captured()), {{}, {1, 1, 4, 4}});
}

void fuzz_manifest(const Bytes& bytes) {
  golden::to_manifest_text(golden::parse_manifest(bytes.text()));
}

void fuzz_report(const Bytes& bytes) {
  const SavedReport saved{"file", read_report(as_file(bytes))};
  for (const auto view :
       {to_json_text, to_terminal_text, to_junit_text, to_markdown_text, to_html_text}) {
    view(saved.report);
  }
  compare_runs(saved, merge_reports({saved, saved}).report);
}

const std::map<std::string, void (*)(const Bytes&)> kReaders = {{"npy", fuzz_npy},
                                                                {"npz", fuzz_npz},
                                                                {"safetensors", fuzz_safetensors},
                                                                {"expression", fuzz_expression},
                                                                {"manifest", fuzz_manifest},
                                                                {"report", fuzz_report}};

}  // namespace
}  // namespace attncheck

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto reader = attncheck::kReaders.at(std::getenv("FUZZ_READER"));
  // On the heap, where the sanitizer sees a read past the end.
  const auto bytes = attncheck::Bytes::allocate(size);
  std::copy_n(reinterpret_cast<const std::byte*>(data), size, bytes.data);
  try {
    reader(bytes);
  } catch (const attncheck::InputError&) {
    // A refusal is a right answer. Any other exception is a find.
  }
  return 0;
}
