#include <numeric>
#include <set>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

std::vector<int64_t> resolve_axes(Binder& binder, int64_t rank) {
  std::vector<int64_t> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  if (binder.params().is_set("axes")) {
    axes = binder.params().integers("axes");
  }
  const std::set<int64_t> distinct(axes.begin(), axes.end());
  if (axes.empty() || distinct.size() != axes.size() || *distinct.rbegin() >= rank) {
    refuse(
        "parameter 'axes': expected one or more distinct indices below the lattice's rank {}, "
        "found {}",
        rank, to_string(axes));
  }
  binder.resolve(binder.params().with_integers("axes", axes));
  return axes;
}

void resolve_mixer(Binder& binder) {
  const Params params = binder.params();
  const std::string mixer = params.word("mixer");
  const Params given = params.nested("mixer_params");
  if (mixer == "none") {
    if (!given.empty()) {
      refuse("parameter 'mixer_params' is unused with mixer=none");
    }
    return;
  }
  if (!params.flag("time")) {
    refuse("mixer={} runs along time, so it needs time=true", mixer);
  }
  try {
    const Params resolved = resolve_params(given, find_variant(mixer).params);
    binder.resolve(params.with_json("mixer_params", resolved.json()));
  } catch (const InputError& error) {
    refuse("mixer_params: {}", error.what());
  }
}

void declare_norm(Binder& binder, const std::string& prefix) {
  if (binder.params().flag("norm")) {
    binder.weight(prefix + "weight", {"C"});
    binder.weight(prefix + "bias", {"C"});
  }
}

void declare_mixer(Binder& binder, int64_t layer) {
  const std::string mixer = binder.params().word("mixer");
  if (mixer == "none") {
    return;
  }
  // Each layer's mixer has its own number of levels or heads.
  binder.forget("N");
  binder.forget("H");
  const std::string prefix = fmt::format("mixers.{}.", layer);
  if (mixer == "fractal") {
    declare_fractal_weights(binder, prefix, binder.params().nested("mixer_params"));
  } else {
    declare_hybrid_weights(binder, prefix);
  }
  declare_norm(binder, fmt::format("time_norms.{}.", layer));
}

void declare_axial(Binder& binder) {
  const Names lattice = declare_lattice(binder);
  const std::vector<int64_t> axes = resolve_axes(binder, std::ssize(lattice));
  resolve_mixer(binder);
  const Params params = binder.params();
  if (params.flag("per_line") && params.word("pooling") == "all") {
    refuse("parameter 'pooling' is unused with per_line=true; it needs per_line=false");
  }
  int64_t index = 0;
  for (int64_t layer = 0; layer < params.integer("layers"); ++layer) {
    for (const int64_t axis : axes) {
      binder.weight(fmt::format("q.{}.weight", index), {"C", "C"});
      binder.weight(fmt::format("k.{}.weight", index), {"C", "C"});
      binder.weight(fmt::format("bias.{}", index), {lattice[axis], lattice[axis]});
      if (params.flag("kernel_residual")) {
        binder.weight(fmt::format("gamma.{}", index), {});
      }
      ++index;
    }
    binder.weight(fmt::format("out.{}.weight", layer), {"C", "C"});
    binder.weight(fmt::format("out.{}.bias", layer), {"C"});
    declare_norm(binder, fmt::format("norms.{}.", layer));
    declare_mixer(binder, layer);
  }
}

}  // namespace

Variant axial() {
  std::vector<Dimension> dims = lattice_dims(causal);
  // Of the time mixers.
  dims.insert(dims.end(), {{"H", Counts::heads, {derived}},
                           {"D", Counts::channels, {derived}},
                           {"N", Counts::levels, {derived}}});
  const Params if_causal = Params::parse(
      R"({"time": true, "mixer_params": {"causal": true, "linear_scope": "visible"}})");
  return {.name = "axial",
          .summary = "the axial block over a masked lattice, per line or pooled, with time mixers",
          .params = {{"layers", Kind::positive_count, ""},
                     {"axes", Kind::counts, "null"},
                     {"time", Kind::flag, "false"},
                     {"per_line", Kind::flag, "true"},
                     {"gate", Kind::word, R"("softmax")", {"softmax", "leaky_relu"}},
                     {"qk_norm", Kind::flag, "false"},
                     {"kernel_residual", Kind::flag, "false"},
                     {"norm", Kind::flag, "true"},
                     {"residual", Kind::flag, "true"},
                     {"pooling", Kind::word, R"("present")", {"present", "all"}},
                     {"mixer", Kind::word, R"("none")", {"none", "fractal", "hybrid"}},
                     {"mixer_params", Kind::object, "{}"}},
          .dims = dims,
          .inputs = {hidden_states(kAxesVary), {"valid", kAxesVary, TensorRole::mask}},
          .outputs = {result(kAxesVary)},
          .has_weights = true,
          .declare = declare_axial,
          .claims = {{"causality", if_causal},
                     {"masked-lattice", Params::parse(R"({"pooling": "present"})")},
                     {"hidden-nan"},
                     {"unused-nan"},
                     {"hidden-bits", if_causal}}};
}

}  // namespace attncheck::schemas
