#include "reports/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "core/bytes.h"
#include "core/error.h"
#include "core/params.h"
#include "reports/digest.h"
#include "reports/fields.h"

namespace attncheck {
namespace {

using Json = nlohmann::json;

constexpr Verdict kVerdicts[] = {Verdict::pass, Verdict::fail, Verdict::inconclusive};

template <class T, template <class...> class Template>
constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
concept ByName = kIs<T, std::map> && std::is_same_v<typename T::key_type, std::string>;

std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

// On one line if that is short, or a row of numbers.
std::string bracketed(char open, const Names& items, char close, bool numbers = false) {
  constexpr size_t kLongestLine = 120;
  const std::string flat = join(items, ", ");
  if (numbers || (flat.size() <= kLongestLine && flat.find('\n') == std::string::npos)) {
    return open + flat + close;
  }
  return open + join(split("\n" + join(items, ",\n"), '\n'), "\n ") + "\n" + close;
}

class Writer {
 public:
  template <class T>
  void operator()(const std::string& name, T& value) {
    members_.push_back(json_string(name) + ": " + encode(value));
  }

  std::string text() const { return bracketed('{', members_, '}'); }

 private:
  template <class T>
  static std::string encode(T& value) {
    if constexpr (std::is_same_v<T, std::string>) {
      return json_string(value);
    } else if constexpr (std::is_same_v<T, JsonText>) {
      return value.text;
    } else if constexpr (std::is_enum_v<T>) {
      return '"' + name_of(value) + '"';
    } else if constexpr (std::is_same_v<T, double>) {
      // JSON has no NaN or infinity, and null would hide which it was.
      return std::isnan(value)   ? R"("nan")"
             : std::isinf(value) ? fmt::format(R"("{}")", value)
                                 : fmt::format("{}", value);
    } else if constexpr (std::is_integral_v<T>) {
      return fmt::format("{}", value);
    } else if constexpr (kIs<T, std::optional>) {
      return value ? encode(*value) : "null";
    } else if constexpr (kIs<T, std::vector>) {
      Names items;
      for (auto& item : value) {
        items.push_back(encode(item));
      }
      return bracketed('[', items, ']', std::is_arithmetic_v<typename T::value_type>);
    } else if constexpr (ByName<T>) {
      Writer object;
      for (auto& [name, item] : value) {
        object(name, item);
      }
      return object.text();
    } else {
      Writer object;
      fields(object, value);
      return object.text();
    }
  }

  Names members_;
};

class Reader {
 public:
  Reader(const Json& json, std::string path) : json_(json), path_(std::move(path)) {}

  template <class T>
  void operator()(const std::string& name, T& value) const {
    static const Json absent;
    expect(json_.is_object(), "an object");
    Reader(json_.contains(name) ? json_.at(name) : absent, path_ + "/" + name).decode(value);
  }

 private:
  void expect(bool met, const char* what) const {
    if (!met) {
      refuse("not a valid report: expected {} at {}", what, path_.empty() ? "the top" : path_);
    }
  }

  template <class T, size_t kCount>
  void decode_name(T& value, const T (&all)[kCount]) const {
    const auto found = std::ranges::find_if(all, [&](T one) { return json_ == name_of(one); });
    expect(found != std::end(all), "a known word");
    value = *found;
  }

  void decode(Verdict& value) const { decode_name(value, kVerdicts); }
  void decode(Outcome& value) const { decode_name(value, kOutcomes); }

  void decode(std::string& value) const {
    expect(json_.is_string(), "a string");
    value = json_.get<std::string>();
  }

  void decode(JsonText& value) const {
    expect(json_.is_object(), "an object");
    value.text = json_.dump();
  }

  void decode(bool& value) const {
    expect(json_.is_boolean(), "true or false");
    value = json_.get<bool>();
  }

  void decode(uint64_t& value) const {
    expect(json_.is_number_unsigned(), "a whole number that is not negative");
    value = json_.get<uint64_t>();
  }

  void decode(int64_t& value) const {
    // Every one is a count or an index. The limit keeps their sums and products from overflowing.
    expect(json_.is_number_unsigned() && json_ <= uint64_t{1} << 44, "a count up to 2^44");
    value = json_.get<int64_t>();
  }

  void decode(double& value) const {
    expect(json_.is_number() || json_ == "nan" || json_ == "inf" || json_ == "-inf", "a number");
    value = json_.is_number() ? json_.get<double>() : std::stod(json_.get<std::string>());
  }

  template <class T>
  void decode(T& value) const {
    if constexpr (kIs<T, std::optional>) {
      if (!json_.is_null()) {
        decode(value.emplace());
      }
    } else if constexpr (kIs<T, std::vector>) {
      expect(json_.is_array(), "a list");
      for (size_t i = 0; i < json_.size(); ++i) {
        Reader(json_[i], path_ + "/" + std::to_string(i)).decode(value.emplace_back());
      }
    } else if constexpr (ByName<T>) {
      expect(json_.is_object(), "an object");
      for (const auto& item : json_.items()) {
        (*this)(item.key(), value[item.key()]);
      }
    } else {
      fields(*this, value);
    }
  }

  const Json& json_;
  std::string path_;
};

}  // namespace

std::string as_utf8(std::string_view text) {
  const bool ascii = std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; });
  return ascii ? std::string(text) : Json::parse(json_string(text)).get<std::string>();
}

std::string to_json_text(const Report& report) {
  // The list of keys serves reading too, so it takes nothing const.
  Report copy = report;
  Provenance provenance = provenance_of(report);
  int64_t format = kReportFormat;
  Writer writer;
  writer("format", format);
  circumstances(writer, copy);
  writer("gpu", provenance.gpu);
  writer("oracles", provenance.oracles);
  writer("contracts", provenance.contracts);
  if (!copy.comparisons.empty()) {
    writer("comparisons", copy.comparisons);
  }
  const auto write_if_present = [&](const std::string& name, auto& section) {
    if (section) {
      writer(name, section);
    }
  };
  sections(write_if_present, copy);
  return writer.text() + "\n";
}

Report read_report(const std::filesystem::path& path) try {
  const Json json = parse_json(Bytes::map(path).text());
  const Reader reader(json, "");
  int64_t format = 0;
  reader("format", format);
  if (format != kReportFormat) {
    refuse("report format: this release reads format {}, found {}", kReportFormat, format);
  }
  Report report;
  circumstances(reader, report);
  if (json.contains("comparisons")) {
    reader("comparisons", report.comparisons);
  }
  sections(reader, report);
  return report;
} catch (const InputError& error) {
  refuse("{}: {}", path.string(), error.what());
}

}  // namespace attncheck
