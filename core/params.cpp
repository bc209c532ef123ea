#include "core/params.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/error.h"

namespace attncheck {
namespace {

using Json = nlohmann::json;
using Kind = ParamSpec::Kind;

// No file of ours nests a quarter as deep.
constexpr int kMaxJsonDepth = 32;

// Counts stay exact in a double, and a sum of two cannot overflow.
constexpr double kMaxCount = 0x1p53;

// The parser's own callback could do this, but makes it quadratic in a checkpoint's tensors.
void require_shallow(std::string_view json) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char letter = json[i];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      i += letter == '\\' ? 1 : 0;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxJsonDepth) {
      refuse("JSON nested past the limit of {} levels", kMaxJsonDepth);
    }
  }
}

// What a shell user types: JSON, Python's spellings, a number such as .5, or a bare word.
Json parse_typed_value(const std::string& text) {
  if (text == "True" || text == "False") {
    return text == "True";
  }
  if (text == "None") {
    return nullptr;
  }
  if (Json::accept(text)) {
    return parse_json(text);
  }
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  if (!text.empty() && *end == '\0' && std::isfinite(number)) {
    return number;
  }
  return text;
}

void collect_names(const Json& object, const std::string& prefix, Names& names) {
  for (const auto& item : object.items()) {
    if (item.value().is_object() && !item.value().empty()) {
      collect_names(item.value(), prefix + item.key() + ".", names);
    } else {
      names.push_back(prefix + item.key());
    }
  }
}

std::string typed_text(const Json& value) {
  if (value.is_string()) {
    return value.get<std::string>();
  }
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_count(const Json& value, double least) {
  if (!value.is_number()) {
    return false;
  }
  const auto number = value.get<double>();
  return number >= least && number <= kMaxCount && number == std::floor(number);
}

// The value in its canonical JSON type, or nothing if it is not of the spec's kind.
std::optional<Json> canonical(const Json& value, const ParamSpec& spec) {
  const double number = value.is_number() ? value.get<double>() : std::nan("");
  const auto accept_if = [](bool valid, const Json& result) {
    return valid ? std::make_optional<Json>(result) : std::nullopt;
  };
  switch (spec.kind) {
    case Kind::flag:
      return accept_if(value.is_boolean(), value);
    case Kind::count:
    case Kind::positive_count:
      if (!is_count(value, spec.kind == Kind::count ? 0 : 1)) {
        return std::nullopt;
      }
      return std::make_optional<Json>(static_cast<int64_t>(number));
    case Kind::real:
      return accept_if(std::isfinite(number), number);
    case Kind::non_negative:
      return accept_if(std::isfinite(number) && number >= 0, number);
    case Kind::positive:
      return accept_if(std::isfinite(number) && number > 0, number);
    case Kind::word: {
      // The word "2" is naturally typed as a number.
      const std::string word = value.is_number() ? fmt::format("{}", number) : typed_text(value);
      return accept_if(contains(spec.words, word), word);
    }
    case Kind::counts: {
      const auto is_index = [](const Json& item) { return is_count(item, 0); };
      if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_index)) {
        return std::nullopt;
      }
      return std::make_optional<Json>(value.get<std::vector<int64_t>>());
    }
    case Kind::tile: {
      if (is_count(value, 1)) {
        return std::make_optional<Json>(static_cast<int64_t>(number));
      }
      if (!value.is_array() || value.size() != 2 || !is_count(value[0], 1) ||
          !is_count(value[1], 1)) {
        return std::nullopt;
      }
      return std::make_optional<Json>(value.get<std::vector<int64_t>>());
    }
    case Kind::sizes: {
      const Json list = value.is_array() ? value : Json::array({value});
      const auto is_size = [](const Json& item) { return is_count(item, 1); };
      if (list.empty() || !std::all_of(list.begin(), list.end(), is_size)) {
        return std::nullopt;
      }
      return std::make_optional<Json>(list.get<std::vector<int64_t>>());
    }
    case Kind::expression:
      return accept_if(value.is_primitive() && !value.is_null(), typed_text(value));
    case Kind::object:
      return accept_if(value.is_object(), value);
  }
  return std::nullopt;
}

std::string expectation(const ParamSpec& spec) {
  switch (spec.kind) {
    case Kind::flag:
      return "true or false";
    case Kind::count:
      return "a whole number from 0 to 2^53";
    case Kind::positive_count:
      return "a whole number from 1 to 2^53";
    case Kind::real:
      return "a finite number";
    case Kind::non_negative:
      return "a finite number that is not negative";
    case Kind::positive:
      return "a finite number above 0";
    case Kind::word:
      return "one of " + join(spec.words);
    case Kind::counts:
      return "a list of whole numbers from 0, such as [0,2]";
    case Kind::tile:
      return "a whole number from 1, or two such as [128,64]";
    case Kind::sizes:
      return "a whole number from 1, or a list of them such as [1,1,1,128]";
    case Kind::expression:
      return "the text of an expression";
    case Kind::object:
      return "a JSON object";
  }
  return {};
}

}  // namespace

Json parse_json(std::string_view text) {
  require_shallow(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    refuse("invalid JSON: {}", error.what());
  }
}

Params::Params() : Params(Json::object()) {}

Params::Params(Json object) : object_(std::make_shared<const Json>(std::move(object))) {
  if (!object_->is_object()) {
    refuse("parameters must be a JSON object, found {}", typed_text(*object_));
  }
}

Params Params::parse(std::string_view text) {
  return Params(parse_json(text));
}

Params Params::from_assignments(const Names& assignments) {
  Params params;
  for (const std::string& assignment : assignments) {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos || equals == 0) {
      refuse("a parameter is written NAME=VALUE, found '{}'", assignment);
    }
    const std::string name = assignment.substr(0, equals);
    const Params next = Params().with_json(name, parse_typed_value(assignment.substr(equals + 1)));
    if (!params.conflicts(next).empty()) {
      refuse("parameter '{}' is given twice, with different values", name);
    }
    params = params.merged(next);
  }
  return params;
}

const Json* Params::find(std::string_view name) const {
  const Json* value = object_.get();
  for (size_t begin = 0; begin <= name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    const auto found = value->find(name.substr(begin, end - begin));
    if (found == value->end()) {
      return nullptr;
    }
    value = &*found;
    begin = end + 1;
  }
  return value;
}

const Json& Params::at(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) {
    refuse("there is no parameter '{}'", name);
  }
  return *value;
}

bool Params::has(std::string_view name) const {
  return find(name) != nullptr;
}

bool Params::is_set(std::string_view name) const {
  const Json* value = find(name);
  return value != nullptr && !value->is_null();
}

bool Params::empty() const {
  return object_->empty();
}

bool Params::flag(std::string_view name) const {
  return at(name).get<bool>();
}

int64_t Params::integer(std::string_view name) const {
  return at(name).get<int64_t>();
}

std::optional<int64_t> Params::optional_integer(std::string_view name) const {
  return is_set(name) ? std::optional(integer(name)) : std::nullopt;
}

double Params::real(std::string_view name) const {
  return at(name).get<double>();
}

std::string Params::word(std::string_view name) const {
  return at(name).get<std::string>();
}

std::vector<int64_t> Params::integers(std::string_view name) const {
  return at(name).get<std::vector<int64_t>>();
}

std::vector<double> Params::reals(std::string_view name) const {
  return at(name).get<std::vector<double>>();
}

Params Params::nested(std::string_view name) const {
  return has(name) ? Params(at(name)) : Params();
}

std::string Params::text(std::string_view name) const {
  return typed_text(at(name));
}

std::string Params::json_text() const {
  return object_->dump();
}

Names Params::names() const {
  Names names;
  collect_names(*object_, "", names);
  return names;
}

Params Params::with_flag(std::string_view name, bool value) const {
  return with_json(name, value);
}

Params Params::with_integer(std::string_view name, std::optional<int64_t> value) const {
  return with_json(name, value ? Json(*value) : Json(nullptr));
}

Params Params::with_real(std::string_view name, double value) const {
  return with_json(name, value);
}

Params Params::with_word(std::string_view name, std::string_view value) const {
  return with_json(name, std::string(value));
}

Params Params::with_integers(std::string_view name, const std::vector<int64_t>& values) const {
  return with_json(name, values);
}

Params Params::with_reals(std::string_view name, const std::vector<double>& values) const {
  return with_json(name, values);
}

Params Params::with_nested(std::string_view name, const Params& values) const {
  return with_json(name, values.json());
}

Params Params::with_json(std::string_view name, const Json& value) const {
  const Names keys = split(name, '.');
  if (keys.size() > kMaxJsonDepth) {
    refuse("a parameter name is nested past the limit of {} levels", kMaxJsonDepth);
  }
  Json object = *object_;
  Json* place = &object;
  for (const std::string& key : keys) {
    if (!place->is_object()) {
      *place = Json::object();
    }
    place = &(*place)[key];
  }
  *place = value;
  return Params(std::move(object)).with_captured(captured_);
}

Params Params::with_value_of(std::string_view name, const Params& source) const {
  return with_json(name, source.at(name)).with_captured(source.captured_);
}

Params Params::with_captured(CapturedTensors more) const {
  Params result = *this;
  more.merge(result.captured_);
  result.captured_ = std::move(more);
  return result;
}

Params Params::without(std::string_view name) const {
  const size_t dot = name.find('.');
  const std::string key(name.substr(0, dot));
  if (dot != std::string_view::npos) {
    return has(name) ? with_json(key, nested(key).without(name.substr(dot + 1)).json()) : *this;
  }
  Json object = *object_;
  object.erase(key);
  return Params(std::move(object)).with_captured(captured_);
}

Params Params::merged(const Params& other) const {
  Json object = *object_;
  object.update(other.json(), /*merge_objects=*/true);
  return Params(std::move(object)).with_captured(captured_).with_captured(other.captured_);
}

Names Params::conflicts(const Params& other) const {
  Names differing;
  for (const std::string& name : names()) {
    const bool both_objects = other.has(name) && at(name).is_object() && other.at(name).is_object();
    if (other.has(name) && !both_objects && at(name) != other.at(name) &&
        text(name) != other.text(name)) {
      differing.push_back(name);
    }
  }
  return differing;
}

std::string Params::describe() const {
  Names items;
  for (const std::string& name : names()) {
    items.push_back(name + "=" + text(name));
  }
  return join(items, " ");
}

Params resolve_params(const Params& given, const std::vector<ParamSpec>& specs) {
  Names known;
  for (const ParamSpec& spec : specs) {
    known.push_back(spec.name);
  }
  for (const auto& item : given.json().items()) {
    if (!contains(known, item.key())) {
      refuse_unknown("parameter", item.key(), known);
    }
  }
  Json resolved = Json::object();
  for (const ParamSpec& spec : specs) {
    const bool nullable = spec.default_value == "null";
    if (spec.only_judges && !given.has(spec.name)) {
      continue;
    }
    if (!given.has(spec.name) || (nullable && !given.is_set(spec.name))) {
      if (spec.default_value.empty()) {
        refuse("parameter '{}' is required: {}", spec.name, expectation(spec));
      }
      const Json fallback = Json::parse(spec.default_value);
      resolved[spec.name] = nullable ? fallback : canonical(fallback, spec).value();
    } else if (const auto value = canonical(given.json().at(spec.name), spec)) {
      resolved[spec.name] = *value;
    } else {
      refuse("parameter '{}': expected {}{}, found {}", spec.name, expectation(spec),
             nullable ? ", or null for none" : "", given.text(spec.name));
    }
  }
  return Params(std::move(resolved)).with_captured(given.captured());
}

}  // namespace attncheck
