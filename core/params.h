// A case's parameters: an immutable JSON object with typed access, cheap to copy and to compile.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/names.h"

namespace attncheck {

// nlohmann::json::parse, refusing nesting deep enough to exhaust the stack later.
nlohmann::json parse_json(std::string_view text);

struct CapturedTensor;
using CapturedTensors = std::map<std::string, std::shared_ptr<const CapturedTensor>, std::less<>>;

// A name with a dot, such as "mixer_params.heads", reaches into a nested object.
class Params {
 public:
  Params();
  explicit Params(nlohmann::json object);

  // From the text of a JSON object.
  static Params parse(std::string_view text);

  // From "NAME=VALUE" items, where a value is JSON or a bare word.
  static Params from_assignments(const Names& assignments);

  // Present, even if null.
  bool has(std::string_view name) const;
  // Present and not null.
  bool is_set(std::string_view name) const;
  bool empty() const;

  bool flag(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  std::optional<int64_t> optional_integer(std::string_view name) const;
  double real(std::string_view name) const;
  std::string word(std::string_view name) const;
  std::vector<int64_t> integers(std::string_view name) const;
  std::vector<double> reals(std::string_view name) const;
  Params nested(std::string_view name) const;

  // The value as the user would type it.
  std::string text(std::string_view name) const;

  // Every value's name, dotted where nested.
  Names names() const;

  Params with_flag(std::string_view name, bool value) const;
  Params with_integer(std::string_view name, std::optional<int64_t> value) const;
  Params with_real(std::string_view name, double value) const;
  Params with_word(std::string_view name, std::string_view value) const;
  Params with_integers(std::string_view name, const std::vector<int64_t>& values) const;
  Params with_reals(std::string_view name, const std::vector<double>& values) const;
  Params with_nested(std::string_view name, const Params& values) const;
  Params with_json(std::string_view name, const nlohmann::json& value) const;
  // Takes the value that `source` has under the name.
  Params with_value_of(std::string_view name, const Params& source) const;
  Params without(std::string_view name) const;

  // Values of `other` win.
  Params merged(const Params& other) const;

  // The names that both have, with different values.
  Names conflicts(const Params& other) const;

  // "causal=true scale=0.5"
  std::string describe() const;

  std::string json_text() const;
  // Using it takes nlohmann/json.hpp, which adds seconds to a folder's build.
  const nlohmann::json& json() const { return *object_; }

  // The tensors that expressions among the values read. Parameters that are made from these, or
  // take a value from them, have them too.
  const CapturedTensors& captured() const { return captured_; }
  // Those of `more` win.
  Params with_captured(CapturedTensors more) const;

 private:
  const nlohmann::json* find(std::string_view name) const;
  const nlohmann::json& at(std::string_view name) const;

  std::shared_ptr<const nlohmann::json> object_;
  CapturedTensors captured_;
};

// One parameter of a variant.
struct ParamSpec {
  enum class Kind {
    flag,
    count,
    positive_count,
    real,
    non_negative,
    positive,
    word,
    counts,
    tile,
    sizes,  // a list of counts from 1 on, or a single one
    expression,
    object
  };

  std::string name;
  Kind kind;
  // JSON text. "null" also makes null a valid value, and "" makes the parameter required.
  std::string default_value;
  Names words = {};
  // It says what passes, how a tensor is stored or what a kernel has built in. No kernel has to
  // take it, and it stands among the resolved parameters only where it was given.
  bool only_judges = false;
  Names other_names = {};   // that users' files have for it
  bool on_request = false;  // as TensorTrait::on_request
  // A tensor. A kernel that does not take it means something of its own by this parameter's name.
  std::string goes_with = {};
};

// Checks `given` against the specs and fills in the defaults.
Params resolve_params(const Params& given, const std::vector<ParamSpec>& specs);

}  // namespace attncheck
