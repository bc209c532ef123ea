/* ggml's flash attention on a CPU, with a floating, q8_0 or q4_0 cache.
 *
 *   cc -O2 -shared -fPIC -I PREFIX/include -I GGML/include ggml.c -o ggml.so \
 *     -L GGML/lib -Wl,-rpath,GGML/lib -lggml-cpu -lggml-base
 *   attncheck check --impl lib:./ggml.so --dtype k=q8_0 --dtype v=q8_0
 *
 * It runs on GGML_THREADS threads, or on one. */
#include <attncheck.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <math.h>
#include <stdlib.h>

/* GGML_TYPE_COUNT for a type that is not passed on. Only a parameter tells blocks apart. */
static enum ggml_type type_of(const DLTensor* tensor, const attncheck_param* blocks) {
  if (tensor->dtype.code == kDLFloat && tensor->dtype.bits != 64) {
    return tensor->dtype.bits == 32 ? GGML_TYPE_F32 : GGML_TYPE_F16;
  }
  if (blocks != NULL && strcmp(blocks->text, "q8_0") == 0) {
    return GGML_TYPE_Q8_0;
  }
  return blocks != NULL && strcmp(blocks->text, "q4_0") == 0 ? GGML_TYPE_Q4_0 : GGML_TYPE_COUNT;
}

/* Over the same memory. ggml lists the fastest axis first, and counts a row in channels. */
static struct ggml_tensor* view_of(struct ggml_context* context, const DLTensor* tensor,
                                   enum ggml_type type) {
  const int64_t* shape = tensor->shape;
  const int64_t blocks = shape[3] * tensor->dtype.bits / 8 / (int64_t)ggml_type_size(type);
  struct ggml_tensor* view = ggml_new_tensor_4d(context, type, blocks * ggml_blck_size(type),
                                                shape[2], shape[1], shape[0]);
  view->data = tensor->data;
  return view;
}

/* A mask's axes may be missing or of size 1. */
static int is_shown(const DLTensor* mask, const int64_t index[4]) {
  int64_t offset = 0;
  for (int axis = 0; axis < mask->ndim; ++axis) {
    offset += index[4 - mask->ndim + axis] % mask->shape[axis] * mask->strides[axis];
  }
  return ((const uint8_t*)mask->data)[offset];
}

/* ggml knows of no causality: it adds an f16 mask to the scores. The caller frees its data. */
static struct ggml_tensor* additive_mask(struct ggml_context* context, const struct ggml_tensor* q,
                                         int64_t keys, const DLTensor* mask, int causal) {
  const int64_t queries = q->ne[1];
  const int64_t heads = mask != NULL ? q->ne[2] : 1;
  const int64_t items = mask != NULL ? q->ne[3] : 1;
  struct ggml_tensor* added =
      ggml_new_tensor_4d(context, GGML_TYPE_F16, keys, queries, heads, items);
  ggml_fp16_t* entries = added->data = malloc(ggml_nbytes(added));
  for (int64_t i = 0; entries != NULL && i < ggml_nelements(added); ++i) {
    const int64_t row = i / keys;
    const int64_t index[4] = {row / queries / heads, row / queries % heads, row % queries,
                              i % keys};
    const int is_future = causal && index[3] > index[2] + keys - queries;
    const int is_hidden = is_future || (mask != NULL && !is_shown(mask, index));
    entries[i] = ggml_fp32_to_fp16(is_hidden ? -INFINITY : 0);
  }
  return added;
}

static int compute(struct ggml_context* context, struct ggml_tensor* result) {
  const char* threads = getenv("GGML_THREADS");
  struct ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, result);
  struct ggml_cplan plan = ggml_graph_plan(graph, threads != NULL ? atoi(threads) : 1, NULL);
  plan.work_data = malloc(plan.work_size);
  const int is_done =
      plan.work_data != NULL && ggml_graph_compute(graph, &plan) == GGML_STATUS_SUCCESS;
  free(plan.work_data);
  return is_done;
}

static int attend(const attncheck_call* call, struct ggml_context* context, enum ggml_type k_type,
                  enum ggml_type v_type) {
  struct ggml_tensor* q = view_of(context, attncheck_input(call, "q"), GGML_TYPE_F32);
  struct ggml_tensor* k = view_of(context, attncheck_input(call, "k"), k_type);
  struct ggml_tensor* v = view_of(context, attncheck_input(call, "v"), v_type);
  const DLTensor* mask = attncheck_input(call, "mask");
  const int causal = attncheck_parameter(call, "causal")->number != 0;
  struct ggml_tensor* added =
      mask != NULL || causal ? additive_mask(context, q, k->ne[1], mask, causal) : NULL;
  const float scale = (float)attncheck_parameter(call, "scale")->number;
  const float softcap = (float)attncheck_parameter(call, "softcap")->number;

  struct ggml_tensor* out = ggml_flash_attn_ext(context, q, k, v, added, scale, 0, softcap);
  out->data = attncheck_output(call, "out")->data;
  const DLTensor* sinks = attncheck_input(call, "sinks");
  if (sinks != NULL) {
    struct ggml_tensor* view = ggml_new_tensor_1d(context, GGML_TYPE_F32, sinks->shape[0]);
    view->data = sinks->data;
    ggml_flash_attn_ext_add_sinks(out, view);
  }
  const int is_done = (added == NULL || added->data != NULL) && compute(context, out);
  free(added != NULL ? added->data : NULL);
  return is_done;
}

static int run(const attncheck_call* call, void* unused) {
  (void)unused;
  const enum ggml_type k_type =
      type_of(attncheck_input(call, "k"), attncheck_parameter(call, "k_type"));
  const enum ggml_type v_type =
      type_of(attncheck_input(call, "v"), attncheck_parameter(call, "v_type"));
  if (type_of(attncheck_input(call, "q"), NULL) != GGML_TYPE_F32 || k_type == GGML_TYPE_COUNT ||
      v_type == GGML_TYPE_COUNT) {
    return attncheck_return(call, ATTNCHECK_UNSUPPORTED,
                            "it takes q in f32, and a cache in f32, f16, q8_0 or q4_0");
  }
  /* Room for the graph, and for q, k, v, out, the mask and the sinks without their data. */
  const struct ggml_init_params room = {
      .mem_size = ggml_graph_overhead() + 6 * ggml_tensor_overhead(), .no_alloc = true};
  struct ggml_context* context = ggml_init(room);
  const int is_done = attend(call, context, k_type, v_type);
  ggml_free(context);
  return is_done ? ATTNCHECK_OK : attncheck_return(call, ATTNCHECK_FAILED, "ggml did not finish");
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32",
                                          .arguments = "causal scale softcap mask sinks",
                                          .params = "align=bottom_right",
                                          .dims = "B=1n Lq=1n Lk=1n",
                                          .layout = "out=bshd",
                                          .precision = "strict,ggml"};
  return &kernel;
}
