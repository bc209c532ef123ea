#include "core/problem.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/contract.h"
#include "core/testing.h"

namespace attncheck {
namespace {

using testing::refused;

Tensor filled(DType dtype, const Shape& shape, double value) {
  Tensor tensor = Tensor::zeros(dtype, shape);
  tensor.fill(value);
  return tensor;
}

struct Mistake {
  std::string vector;
  Names params;
  TensorMap inputs;
  std::string cause;
};

TEST(Schema, NamesTheCauseOfEachMistake) {
  const auto f32 = [](const Shape& shape, double value = 0) {
    return filled(DType::f32, shape, value);
  };
  const auto offsets = [](const std::vector<double>& values) {
    return Tensor::from_values(DType::i32, {std::ssize(values)}, values);
  };
  const Mistake mistakes[] = {
      {"softmax-gqa",
       {},
       {{"k", f32({2, 2, 11, 9})}},
       "'k': expected shape [B=2,Hkv,Lk,D=8], found [2,2,11,9]"},
      {"softmax-gqa", {}, {{"q", f32({2, 3, 7, 8})}}, "Hkv=2 does not divide Hq=3"},
      {"softmax-gqa", {}, {{"q", f32({2, 4, 7, 0})}}, "D at least 1"},
      {"softmax-gqa", {}, {{"masks", f32({1})}}, "did you mean 'mask'"},
      {"softmax-gqa", {}, {{"mask", f32({7, 11}, -1e9)}}, "`bias`"},
      {"softmax-gqa", {}, {{"mask", f32({7, 10})}}, "broadcasts to [B=2,Hq=4,Lq=7,Lk=11]"},
      {"softmax-gqa", {}, {{"bias", f32({11}, INFINITY)}}, "+inf"},
      {"softmax-gqa", {}, {{"kv_len", filled(DType::i32, {2}, 12)}}, "0 to Lk=11"},
      {"softmax-gqa", {"casual=true"}, {}, "did you mean 'causal'"},
      {"softmax-gqa", {"causal=true"}, {}, "align=bottom_right"},
      {"softmax-gqa", {"causal=1"}, {}, "true or false"},
      {"softmax-gqa", {"window_left=-1"}, {}, "or null"},
      {"softmax-gqa", {"softcap=-1"}, {}, "not negative"},
      {"linear-loop", {"epsilon=0.5"}, {}, "unused"},
      {"gated-delta-grouped", {}, {{"q", f32({2, 3, 9, 5})}}, "H=2 does not divide Hq=3"},
      {"gated-delta-grouped", {}, {{"log_decay", f32({2, 2, 9, 3})}}, "[B=2,H=2,L=9,D=5]"},
      {"gated-delta-grouped", {}, {{"cu_seqlens", offsets({0, 9})}}, "needs B=1"},
      {"linear-packed", {}, {{"cu_seqlens", offsets({3, 1, 7})}}, "found 3 first"},
      {"linear-packed", {}, {{"cu_seqlens", offsets({0, 4, 3, 11})}}, "found 3 after 4"},
      {"linear-packed", {}, {{"cu_seqlens", offsets({0, 3, 4, 10})}}, "end at L=11"},
      {"linear-packed", {}, {{"cu_seqlens", offsets({0, 11})}}, "'state_s': expected shape [N=1"},
      {"softmax-packed", {}, {{"cu_seqlens_k", offsets({0, 16})}}, "'cu_seqlens_k': expected"},
      {"softmax-packed", {}, {{"mask", f32({11, 16})}}, "cannot go with 'cu_seqlens'"},
      {"softmax-packed", {"align=null"}, {}, "3 queries for 5 keys"},
      {"rope", {"rotary_dim=3"}, {}, "even"},
      {"rope", {}, {{"positions", filled(DType::i64, {2, 9}, -1)}}, "not negative"},
      {"axial-contract-dense", {"axis=2"}, {}, "rank 2"},
      {"axial-contract-dense", {}, {{"valid", f32({3, 4})}}, "at least one present"},
      {"fractal-1-levels", {"heads=3"}, {}, "H=3 does not divide C=16"},
      {"hybrid-causal", {}, {{"past_k", f32({2, 2, 1, 8})}}, "both"},
      {"axial-line-dense", {"norm=false"}, {}, "unused tensor 'norms.0.bias'"},
      {"axial-line-dense", {"layers=1000000000000"}, {}, "'q.4.weight' is missing"},
      {"axial-line-dense", {"axes=[0,0]"}, {}, "distinct"},
      {"axial-line-dense", {"mixer=hybrid"}, {}, "time=true"},
      {"axial-time-fractal",
       {"mixer_params.head=2"},
       {},
       "mixer_params: unknown parameter 'head'"}};
  for (const Mistake& mistake : mistakes) {
    Case wrong = testing::load_vector(mistake.vector);
    wrong.params = wrong.params.merged(Params::from_assignments(mistake.params));
    for (const auto& [name, tensor] : mistake.inputs) {
      wrong.inputs[name] = tensor;
    }
    EXPECT_TRUE(refused([&] { validate(wrong); }, mistake.cause));
  }
}

TEST(Schema, RefusesAHugeOutputFromEmptyInputs) {
  const Tensor empty = Tensor::zeros(DType::f32, {1, 1, 0, 1 << 20});
  const Case huge{"linear", {}, {{"q", empty}, {"k", empty}, {"v", empty}}};
  EXPECT_TRUE(refused([&] { validate(huge); }, "output 'final_s'"));
}

TEST(Schema, AcceptsResolvedParametersAgain) {
  for (const auto& file : testing::vector_files()) {
    Case again = load_case(file);
    again.params = validate(again).params;
    EXPECT_EQ(validate(again).params.describe(), again.params.describe()) << file;
  }
}

TEST(Schema, TakesNumericMasksAndIgnoresRopeBuffers) {
  Case hybrid = testing::load_vector("hybrid-causal");
  hybrid.inputs["rope.inv_freq"] = Tensor::zeros(DType::f32, {4});
  hybrid.inputs["mask"] = filled(DType::f16, {10, 10}, 1);
  const Problem problem = validate(hybrid);
  EXPECT_EQ(problem.input("mask").dtype(), DType::boolean);
  EXPECT_EQ(problem.find("rope.inv_freq"), nullptr);
}

TEST(Types, RoundingKeepsWideTensorsUnlessNamed) {
  const Problem problem = validate(testing::load_vector("softmax-everything"));
  const Problem rounded = with_types(problem, {DType::bf16, {{"sinks", DType::f16}}});
  EXPECT_EQ(rounded.input("bias").dtype(), DType::bf16);
  EXPECT_EQ(rounded.input("alibi_slopes").dtype(), DType::f32);
  EXPECT_EQ(rounded.input("sinks").dtype(), DType::f16);
  EXPECT_EQ(rounded.output_spec("lse").dtype, DType::f32);
}

TEST(Types, RefusesInputsThatOverflow) {
  const Case loud = testing::softmax_case(DType::f32, 1, 1, 1, 1);
  loud.inputs.at("v").fill(1e5);
  EXPECT_TRUE(refused([&] { with_types(validate(loud), {DType::f16}); }, "overflows f16"));
}

TEST(Params, ReadsValuesAsTheyAreTyped) {
  const Params params =
      Params::from_assignments({"a=True", "b=.5", "c=top_left", "d.e=[1,2]", "f=-inf"});
  EXPECT_EQ(params.describe(), "a=true b=0.5 c=top_left d.e=[1,2] f=-inf");
  EXPECT_TRUE(refused([] { Params::from_assignments({"a=1", "a=2"}); }, "twice"));
}

TEST(Contract, ResolvesRolesForAStorageType) {
  const Precision strict = Contract::parse("strict,state=bf16").for_storage(DType::f16);
  EXPECT_EQ(strict[Role::operand].name, "f16");
  EXPECT_EQ(strict[Role::query].name, "f32");
  EXPECT_EQ(strict[Role::state].name, "bf16");
  EXPECT_EQ(Contract::fused().for_storage(DType::f32), Contract::strict().for_storage(DType::f32));
  EXPECT_EQ(Contract::parse("eager").for_storage(DType::f64),
            Contract::strict().for_storage(DType::f64));
  EXPECT_TRUE(refused([] { Contract::parse("fused,stat=bf16"); }, "did you mean 'state'"));
}

TEST(Contract, ComposesRelaxationsInAnyOrder) {
  const auto in_f16 = [](const char* text) {
    return Contract::parse(text).for_storage(DType::f16);
  };
  EXPECT_EQ(in_f16("flush-f16"), in_f16("fused,flush-f16"));
  EXPECT_EQ(in_f16("strict,truncated,state=f16"), in_f16("strict,state=f16,truncated"));
  EXPECT_EQ(in_f16("truncated,truncated-operands"), in_f16("truncated"));
  EXPECT_TRUE(in_f16("eager,flush-f16")[Role::score].flushes);
  EXPECT_TRUE(in_f16("truncated").of_output(DType::f16).truncates);
  EXPECT_FALSE(in_f16("truncated").of_output(DType::f32).truncates);
  EXPECT_FALSE(in_f16("truncated-operands").of_output(DType::f16).truncates);
  EXPECT_EQ(Contract::parse("tf32,3xtf32").for_storage(DType::f32),
            Contract::parse("tf32").for_storage(DType::f32));
  EXPECT_TRUE(refused([] { Contract::parse("3xtf33"); }, "did you mean '3xtf32'"));
  EXPECT_TRUE(refused([] { Contract::parse("fused,flush"); }, "flush-f16"));
}

TEST(Contract, ListsTheRelaxationsThatChangeAStorageType) {
  for (const DType storage : {DType::f32, DType::f16, DType::bf16}) {
    for (const Relaxation& relaxation : Contract::hardware(storage)) {
      const Contract relaxed = Contract::strict().with(relaxation.text);
      EXPECT_EQ(relaxed.name(), "strict," + relaxation.text);
      EXPECT_NE(relaxed.for_storage(storage), Contract::strict().for_storage(storage));
    }
  }
  EXPECT_EQ(Contract::hardware(DType::f32).front().text, "3xtf32");
  EXPECT_TRUE(Contract::hardware(DType::f64).empty());
}

}  // namespace
}  // namespace attncheck
