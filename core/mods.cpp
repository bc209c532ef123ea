#include "core/mods.h"

#include <map>

#include "core/error.h"
#include "core/expressions/reader.h"

namespace attncheck {
namespace {

std::shared_ptr<const expressions::Expression> read_mod(const Params& params, const char* name,
                                                        expressions::Purpose purpose) try {
  if (!params.is_set(name)) {
    return nullptr;
  }
  return std::make_shared<const expressions::Expression>(
      read_expression(params.text(name), purpose, params.captured()));
} catch (const InputError& error) {
  refuse("parameter '{}': {}", name, error.what());
}

}  // namespace

bool Mods::vary_along(std::string_view dim) const {
  using enum expressions::Variable;
  static const std::map<std::string_view, expressions::Variable> kCountedBy = {
      {"B", kItem}, {"N", kItem}, {"Hq", kHead}, {"Hkv", kHead}, {"Lq", kQuery}, {"Lk", kKey}};
  const auto found = kCountedBy.find(dim);
  return found != kCountedBy.end() &&
         ((score && score->reads(found->second)) || (mask && mask->reads(found->second)));
}

Mods read_mods(const Params& params) {
  return {read_mod(params, kScoreMod, expressions::Purpose::score_mod),
          read_mod(params, kMaskMod, expressions::Purpose::mask_mod)};
}

}  // namespace attncheck
