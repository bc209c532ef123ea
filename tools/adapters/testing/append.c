/* cache_append in place, on strided pools of [P,S,Hkv,D]. The variable FAULT names a fault. */
#include <attncheck.h>
#include <stdlib.h>

static int has_fault(const char* name) {
  const char* fault = getenv("FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

static void write_pool(const DLTensor* tokens, const DLTensor* mapping, const DLTensor* pool) {
  const int64_t bytes = pool->dtype.bits / 8;
  const int64_t page_size = pool->shape[1];
  const int64_t* to = pool->strides;
  const int64_t* from = tokens->strides;
  for (int64_t t = 0; t < tokens->shape[0]; ++t) {
    const int64_t slot = ((const int64_t*)mapping->data)[t * mapping->strides[0]];
    if (slot < 0 && !(slot == -1 && page_size > 1 && has_fault("negative slot"))) {
      continue;
    }
    int64_t first = slot / page_size * to[0] + slot % page_size * to[1];
    first = has_fault("narrow offset") ? (int64_t)(uint32_t)first : first;
    for (int64_t h = 0; h < tokens->shape[1]; ++h) {
      for (int64_t c = 0; c < tokens->shape[2]; ++c) {
        char* source = (char*)tokens->data + (t * from[0] + h * from[1] + c * from[2]) * bytes;
        memcpy((char*)pool->data + (first + h * to[2] + c * to[3]) * bytes, source, bytes);
        if (has_fault("clears tokens")) {
          memset(source, 0, bytes);
        }
      }
    }
  }
  /* The first element past a row, where a view leaves a gap there. */
  if (has_fault("writes a gap") && to[3] == 1 && to[1] == 3 * pool->shape[3] && page_size > 1) {
    memset((char*)pool->data + pool->shape[3] * bytes, 0, bytes);
  }
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const DLTensor* mapping = attncheck_input(call, "slot_mapping");
  write_pool(attncheck_input(call, "k"), mapping, attncheck_input(call, "k_cache"));
  write_pool(attncheck_input(call, "v"), mapping, attncheck_input(call, "v_cache"));
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "cache_append",
                                          .layout = "bshd",
                                          .strided = 1};
  return &kernel;
}
