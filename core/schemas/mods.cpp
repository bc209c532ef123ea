// Softmax's score_mod and mask_mod.
#include "core/mods.h"

#include "core/expressions/domain.h"
#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void require_values(const Binder& binder, const Extents& extents, const char* name,
                    const expressions::Expression& expression) {
  const int64_t items = binder.dim(binder.has("cu_seqlens") ? "N" : "B");
  for (int64_t n = 0; n < std::ssize(extents); ++n) {
    const auto [queries, keys] = extents[n];
    const expressions::Box box{{n, 0, 0, 0},
                               {extents.size() == 1 ? items - 1 : n, binder.dim("Hq") - 1,
                                static_cast<int64_t>(queries) - 1, static_cast<int64_t>(keys) - 1}};
    // The oracle refuses an index that a search which gave up has missed.
    if (const auto gap = survey(expression, box).gap) {
      refuse("parameter '{}': {}", name, *gap);
    }
  }
}

}  // namespace

ParamSpec mod_param(const char* name) {
  return {.name = name,
          .kind = ParamSpec::Kind::expression,
          .default_value = "null",
          .only_judges = true,
          .on_request = true};
}

void declare_mods(Binder& binder, const Extents& extents) {
  const Mods mods = read_mods(binder.params());
  for (const auto& [name, expression] : {std::pair(kScoreMod, mods.score), {kMaskMod, mods.mask}}) {
    if (expression) {
      require_values(binder, extents, name, *expression);
    }
  }
  binder.modify(mods);
}

}  // namespace attncheck::schemas
