/* The C interface of attncheck. A shared library that defines attncheck_entry is checked by
 *
 *   attncheck check --impl lib:./libmykernel.so
 *
 * It needs this header and DLPack's, and links nothing of attncheck. */
#ifndef ATTNCHECK_H_
#define ATTNCHECK_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* Later versions only add fields at the ends of attncheck_call and attncheck_kernel. */
#define ATTNCHECK_ABI_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this is C. */

/* What a kernel returns. Any other value is a failure too. */
enum { ATTNCHECK_OK = 0, ATTNCHECK_FAILED = 1, ATTNCHECK_UNSUPPORTED = 77 };

/* The `dtype.code` of the 8-bit floating types. They are DLPack 1.1's, which older headers lack. */
enum { ATTNCHECK_E4M3 = 10, ATTNCHECK_E4M3FNUZ = 11, ATTNCHECK_E5M2 = 12, ATTNCHECK_E5M2FNUZ = 13 };

/* `data` points at the first element, and `strides` is never null. Masks are bytes of 0 or 1
 * (kDLUInt, 8 bits), and lengths and positions are 64-bit integers. A tensor of blocks is bytes
 * too, and a parameter such as `k_type` names their layout. */
typedef struct attncheck_tensor {
  const char* name;
  DLTensor tensor;
} attncheck_tensor;

/* Defaults are worked out. A parameter that is null, such as a window with no limit, is left out.
 * One inside an object has a dotted name: "mixer_params.heads". */
typedef struct attncheck_param {
  const char* name;
  double number;    /* 1 or 0 for true or false; NaN for a word or a list */
  const char* text; /* as on the command line: "true", "0.125", "top_left", "[0,2]" */
} attncheck_param;

/* One case. All of it belongs to the caller and lasts until the kernel returns. The pools of
 * cache_append are inputs to write to, and are not among the outputs. */
typedef struct attncheck_call {
  const char* variant;
  const attncheck_tensor* inputs; /* a layer's weights too, under their state_dict names */
  size_t input_count;
  const attncheck_tensor* outputs; /* contiguous, and full of garbage */
  size_t output_count;
  const attncheck_param* params;
  size_t param_count;
  void* stream;  /* a cudaStream_t that the caller waits for; null on the host */
  char* message; /* room to say why a case failed or is unsupported */
  size_t message_size;
} attncheck_call;

/* What a kernel supports. Lists are separated by spaces, and each may be null. */
typedef struct attncheck_kernel {
  uint32_t abi_version; /* ATTNCHECK_ABI_VERSION */
  int (*run)(const attncheck_call* call, void* context);
  void* context;
  const char* variants;  /* "softmax"; required */
  const char* dtypes;    /* as for --dtype: "f16 bf16 k=e4m3"; null for all four */
  const char* arguments; /* the optional tensors and parameters that it reads: "causal scale" */
  const char* outputs;   /* those beside `out` that it writes: "lse grad.q", or "grad.*" */
  const char* params;    /* its conventions, as for --param: "align=top_left" */
  const char* dims;      /* as for --dim: "D=64,128 Dv=D" */
  const char* layout;    /* as for --layout: "bshd" */
  const char* precision; /* as for --precision; null for "fused" */
  const char* device;    /* "cuda" for GPU memory; null for "cpu" */
  int strided;           /* not 0 if it takes inputs that are not contiguous */
} attncheck_kernel;

/* Define this in the library. The kernel is called from one thread, one case at a time. */
__attribute__((visibility("default"))) const attncheck_kernel* attncheck_entry(void);

/* For a program that holds a kernel and runs under --impl worker:COMMAND. It answers cases until
 * the run ends, and returns the status to exit with. Link attncheck::attncheck for it. */
int attncheck_serve(const attncheck_kernel* kernel);

static inline const DLTensor* attncheck_find_(const attncheck_tensor* tensors, size_t count,
                                              const char* name) {
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(tensors[i].name, name) == 0) {
      return &tensors[i].tensor;
    }
  }
  return NULL;
}

/* Null for an optional tensor that the case lacks. */
static inline const DLTensor* attncheck_input(const attncheck_call* call, const char* name) {
  return attncheck_find_(call->inputs, call->input_count, name);
}

static inline const DLTensor* attncheck_output(const attncheck_call* call, const char* name) {
  return attncheck_find_(call->outputs, call->output_count, name);
}

/* Null for a parameter that is null. */
static inline const attncheck_param* attncheck_parameter(const attncheck_call* call,
                                                         const char* name) {
  for (size_t i = 0; i < call->param_count; ++i) {
    if (strcmp(call->params[i].name, name) == 0) {
      return &call->params[i];
    }
  }
  return NULL;
}

/* As in: return attncheck_return(call, ATTNCHECK_UNSUPPORTED, "odd head size"); */
static inline int attncheck_return(const attncheck_call* call, int status, const char* message) {
  snprintf(call->message, call->message_size, "%s", message);
  return status;
}

/* The rest is not for calling. nvcc gives each library a private copy of the CUDA runtime, so only
 * code inside the library can ask whether a launch was refused. Without CUDA, these are null. */
static int attncheck_last_error_(void) __attribute__((weakref("cudaGetLastError")));
static const char* attncheck_error_text_(int) __attribute__((weakref("cudaGetErrorString")));

static inline int attncheck_take_error_(int (*take)(void), const char* (*describe)(int),
                                        const char** text) {
  const int code = take != NULL ? take() : 0;
  *text = code != 0 && describe != NULL ? describe(code) : "unknown";
  return code;
}

__attribute__((weak, visibility("default"))) int attncheck_take_cuda_error_(const char** text);
/* NOLINTNEXTLINE(misc-definitions-in-headers): it is weak. */
int attncheck_take_cuda_error_(const char** text) {
  return attncheck_take_error_(attncheck_last_error_, attncheck_error_text_, text);
}

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* ATTNCHECK_H_ */
