/* Softmax attention in a C library.
 *
 *   cc -O2 -shared -fPIC -I PREFIX/include library.c -o libattention.so -lm
 *   attncheck check --impl lib:libattention.so */
#include <attncheck.h>
#include <math.h>

/* One query against the first `keys` keys of its head, with a running maximum. */
static void attend(const float* q, const float* k, const float* v, int64_t keys, int64_t size,
                   float scale, float* out) {
  float top = -INFINITY;
  float sum = 0;
  memset(out, 0, size * sizeof(float));
  for (int64_t j = 0; j < keys; ++j) {
    float dot = 0;
    for (int64_t c = 0; c < size; ++c) {
      dot += q[c] * k[j * size + c];
    }
    const float score = scale * dot;
    const float fade = score > top ? expf(top - score) : 1;
    top = fmaxf(top, score);
    const float weight = expf(score - top);
    sum = sum * fade + weight;
    for (int64_t c = 0; c < size; ++c) {
      out[c] = out[c] * fade + weight * v[j * size + c];
    }
  }
  for (int64_t c = 0; c < size && keys > 0; ++c) {
    out[c] /= sum;
  }
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const DLTensor* q = attncheck_input(call, "q");
  const float* k = attncheck_input(call, "k")->data;
  const float* v = attncheck_input(call, "v")->data;
  float* out = attncheck_output(call, "out")->data;
  const int causal = attncheck_parameter(call, "causal")->number != 0;
  const float scale = (float)attncheck_parameter(call, "scale")->number;

  const int64_t queries = q->shape[2];
  const int64_t keys = attncheck_input(call, "k")->shape[2];
  const int64_t size = q->shape[3];
  for (int64_t head = 0; head < q->shape[0] * q->shape[1]; ++head) {
    for (int64_t i = 0; i < queries; ++i) {
      const int64_t row = (head * queries + i) * size;
      const int64_t first_key = head * keys * size;
      const int64_t visible = causal && i < keys ? i + 1 : keys;
      attend((const float*)q->data + row, k + first_key, v + first_key, visible, size, scale,
             out + row);
    }
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32",
                                          .arguments = "causal scale",
                                          .params = "align=top_left",
                                          .dims = "Hq=Hkv Dv=D"};
  return &kernel;
}
