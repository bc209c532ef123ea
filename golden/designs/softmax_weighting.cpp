// Vectors with dropout and with sigmoid weights, which a suite has only on request.
#include "core/weighting.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

std::vector<Design> dropout_designs() {
  const Choice readout = {"v", one_hot()};
  const auto is_second_query = [](const Place& at) { return at[-2] == 1; };
  return {{"dropout", "a missing gain, or another head's or item's pattern",
           "B=2 Hq=2 Lq=5 Lk=9 dropout_p=0.25"},
          {"dropout-causal",
           "dropped keys left out of the sum or of lse",
           "Lk=11 causal=true dropout_p=0.5",
           {readout}},
          {"dropout-whole-row",
           "NaN from a row whose weights are all dropped",
           "dropout_p=0.1",
           {{kKeep, except(share(0.9), 0, is_second_query)}}},
          {"dropout-sinks",
           "a sink that is dropped, or gets the gain",
           "Hq=2 dropout_p=0.5",
           {{"sinks", normal(1, 1)}}},
          {"dropout-tiles", "a tile that reads another's part of the pattern",
           "Lq=70 Lk=150 D=4 dropout_p=0.1"},
          {"dropout-packed",
           "a pattern read from the start of the pack",
           "Lk=12 N=2 dropout_p=0.5",
           {{"cu_seqlens", cycle({0, 5, 12})}, readout}}};
}

std::vector<Design> sigmoid_designs() {
  const Choice readout = {"v", one_hot()};
  const Choice no_scores = {"q", all(0)};
  return {{"sigmoid", "weights divided by their sum", "B=2 Hq=2 Lq=5 Lk=9 weight=sigmoid"},
          {"sigmoid-causal",
           "hidden keys that weigh a half",
           "Lk=11 causal=true weight=sigmoid",
           {readout}},
          {"sigmoid-far-scores",
           "an exponential that overflows, or clamped scores",
           "Lk=8 weight=sigmoid",
           {no_scores, {"bias", cycle({-200, -20, -9, -1, 0, 9, 20, 200})}, readout}},
          {"sigmoid-long",
           "faint weights lost beside a bias of about -ln Lk",
           "Lq=3 Lk=1030 D=4 weight=sigmoid",
           {{"bias", all(-7), {"1", "1", "1", "1"}}, {"v", normal(1, 1)}}},
          {"sigmoid-packed",
           "keys of another sequence seen",
           "Lk=12 N=2 weight=sigmoid",
           {{"cu_seqlens", cycle({0, 5, 12})}, readout}}};
}

}  // namespace

void draw_dropout_pattern(Sketch& sketch) {
  if (const double rate = dropout_rate(sketch.params()); rate > 0) {
    sketch.add(kKeep, {"B", "Hq", "Lq", "Lk"}, share(1 - rate), TensorRole::mask);
  }
}

Family with_weighting_designs(Family softmax) {
  for (const auto& [specialty, designs] :
       {std::pair(kKeep, dropout_designs()), std::pair(kWeight, sigmoid_designs())}) {
    for (Design design : designs) {
      design.specialty = specialty;
      softmax.designs.push_back(design);
    }
  }
  softmax.with_gradients.insert(
      softmax.with_gradients.end(),
      {{"dropout", "a gradient without the pattern or the gain"},
       {"dropout-sinks", "a sink's gradient without the gain"},
       {"dropout-tiles", "a tile that reads another's part of the pattern"},
       {"sigmoid", "softmax's slope, or its mean, in place of the sigmoid's"},
       {"sigmoid-far-scores", "a slope that overflows"}});
  return softmax;
}

}  // namespace attncheck::golden
