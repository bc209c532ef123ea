// Picks the kernel for each operation, and holds those that use no tensor cores.
#include "optimized/cuda/kernels/attention_plain.h"
#include "optimized/cuda/kernels/elementwise.h"
#include "optimized/cuda/kernels/gated_delta.h"
#include "optimized/cuda/kernels/linear.h"
#include "optimized/cuda/kernels/linear_backward.h"
#include "optimized/cuda/kernels/option_gradients.h"
#include "optimized/cuda/kernels/product.h"
#include "optimized/cuda/kernels/rows.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {
namespace {

template <class Arguments>
struct Counted {
  Arguments arguments;
  int64_t threads;
};

template <class Body, class Arguments>
struct EachThread {
  static constexpr int kResidentBlocks = 6;
  static constexpr int kSharedBytes = 0;

  static int64_t blocks(const Counted<Arguments>& work) { return ceil_div(work.threads, kThreads); }

  ATTNCHECK_DEVICE static void run(const Counted<Arguments>& work, int64_t block) {
    const int64_t index = block * kThreads + thread_index();
    if (index < work.threads) {
      Body::run(work.arguments, index);
    }
  }
};

template <class Body, class Arguments>
void launch_each(Queue& queue, const Arguments& arguments) {
  launch<EachThread<Body, Arguments>>(queue,
                                      Counted<Arguments>{arguments, Body::threads(arguments)});
}

struct Dispatch {
  Queue& queue;

  void operator()(const Attention& a) const {
    if (!launch_on_tensor_cores(queue, a)) {
      launch<PlainAttention>(queue, a);
    }
  }

  void operator()(const Product& p) const {
    if (p.depth < kStep || p.columns < kOctet) {
      launch_each<ThinProduct>(queue, p);
    } else if (!launch_on_tensor_cores(queue, p)) {
      launch_tiled_product<DType::f32>(queue, p);
    }
  }

  void operator()(const LinearOutputs& p) const {
    if (!launch_on_tensor_cores(queue, p)) {
      launch<ChunkOutputs<DType::f32>>(queue, p.linear);
    }
  }

  void operator()(const GatedDelta& p) const {
    launch_each<DecayProducts>(queue, p);
    if (p.gates > 1) {
      launch<ChannelWeights<kTile>>(queue, p);
    } else {
      launch<ChunkWeights>(queue, p);
    }
    launch<DeltaScan>(queue, p);
    launch<DeltaAnswers>(queue, p);
  }

  void operator()(const MmaDelta& m) const {
    launch_each<DecayProducts>(queue, m.rule);
    if (m.rule.gates > 1) {
      launch<ChannelWeights<kLongestMmaChunk>>(queue, m.rule);
    }
    launch_on_tensor_cores(queue, m);
  }

  void operator()(const AttentionGradients& g) const {
    launch_each<RowSums>(queue, g);
    if (!launch_on_tensor_cores(queue, g)) {
      launch<QueryGradients>(queue, g);
      launch<KeyGradients>(queue, g);
      launch_each<SlopeTerms>(queue, g);
    }
    launch_each<HeadGradients>(queue, g);
    launch_each<BiasGradients>(queue, g);
  }

  void operator()(const LinearGradients& g) const {
    switch (g.step) {
      case LinearGradients::Step::operands:
        return launch_each<LinearOperands>(queue, g);
      case LinearGradients::Step::division:
        return launch_each<DivisionGradients>(queue, g);
      case LinearGradients::Step::inputs:
        return launch_each<LinearInputGradients>(queue, g);
    }
  }

  void operator()(const LinearStates& p) const { launch<StateScan>(queue, p.linear); }
  void operator()(const MergeSplits& p) const { launch_each<SplitMerger>(queue, p.attention); }
  void operator()(const Gate& p) const { launch<GateRows>(queue, p); }
  void operator()(const Norm& p) const { launch<NormRows>(queue, p); }
  void operator()(const Pool& p) const { launch<PoolRows>(queue, p); }
  void operator()(const Rope& p) const { launch_each<RopePairs>(queue, p); }
  void operator()(const Copy& p) const { launch_each<CopyOctets>(queue, p); }
  void operator()(const SiluProduct& p) const { launch_each<SiluOctets>(queue, p); }
  void operator()(const Blend& p) const { launch_each<BlendElements>(queue, p); }
  void operator()(const MixLevels& p) const { launch_each<MixOctets>(queue, p); }
};

}  // namespace

void launch_operation(Queue& queue, const Operation& operation) {
  std::visit(Dispatch{queue}, operation);
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
