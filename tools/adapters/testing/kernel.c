/* RMS normalization that commits the fault named in FAULT wherever C is odd. kernel.py is its twin.
 * Other variables replace parts of its declaration. */
#include <attncheck.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

static void normalize(const float* x, const float* weight, int64_t size, int64_t channels,
                      float* out) {
  for (int64_t row = 0; row < size; row += channels) {
    float squares = 0;
    for (int64_t c = 0; c < channels; ++c) {
      squares += x[row + c] * x[row + c];
    }
    for (int64_t c = 0; c < channels; ++c) {
      out[row + c] = x[row + c] / sqrtf(squares / (float)channels + 1e-6F) * weight[c];
    }
  }
}

static void differentiate(const float* x, const float* weight, const float* grad_out, int64_t size,
                          int64_t channels, float* grad_x) {
  for (int64_t row = 0; row < size; row += channels) {
    double squares = (double)channels * 1e-6;
    double along = 0;
    for (int64_t i = row; i < row + channels; ++i) {
      squares += (double)x[i] * x[i];
      along += (double)grad_out[i] * weight[i - row] * x[i];
    }
    for (int64_t i = row; i < row + channels; ++i) {
      const double inner = (double)grad_out[i] * weight[i - row] - x[i] * along / squares;
      grad_x[i] = (float)(inner / sqrt(squares / (double)channels));
    }
  }
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const DLTensor* x = attncheck_input(call, "x");
  float* weight = attncheck_input(call, "weight")->data;
  float* out = attncheck_output(call, "out")->data;
  const int64_t channels = x->shape[x->ndim - 1];
  const int64_t size = x->shape[0] * x->strides[0];
  const char* fault = channels % 2 != 0 ? getenv("FAULT") : "none";

  const int on_gpu = x->device.device_type == kDLCUDA && call->stream != NULL;
  if (on_gpu != (getenv("DEVICE") != NULL)) {
    return attncheck_return(call, ATTNCHECK_FAILED, "the tensors are on the wrong device");
  }
  if (strcmp(fault, "no result") != 0) {
    normalize(x->data, weight, size, channels, out);
  }
  const DLTensor* grad_x = attncheck_output(call, "grad.x");
  if (grad_x != NULL) {
    const float* grad_out = attncheck_input(call, "grad_out")->data;
    differentiate(x->data, weight, grad_out, size, channels, grad_x->data);
  }
  if (strcmp(fault, "crash") == 0) {
    puts("last words");
    abort();
  } else if (strcmp(fault, "exit") == 0) {
    _exit(3);
  } else if (strcmp(fault, "error") == 0) {
    return attncheck_return(call, ATTNCHECK_FAILED, "the tile does not fit");
  } else if (strcmp(fault, "hang") == 0) {
    pause();
  } else if (strcmp(fault, "child") == 0) {
    return system("\"$CHILD\""); /* NOLINT(bugprone-command-processor): the test names it. */
  } else if (strcmp(fault, "skip") == 0) {
    return attncheck_return(call, ATTNCHECK_UNSUPPORTED, "odd widths are not done yet");
  } else if (strcmp(fault, "print") == 0) {
    printf("noise \xff {\"status\": \"failed\"}%100000s\n", "");
  } else if (strcmp(fault, "change input") == 0) {
    weight[0] += 1;
  } else if (strcmp(fault, "overrun") == 0) {
    out[size] = 0;
  } else if (strcmp(fault, "wrong") == 0 && size > 0) {
    out[0] += 1;
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static attncheck_kernel kernel = {.run = run, .variants = "rmsnorm", .dtypes = "f32"};
  kernel.abi_version = ATTNCHECK_ABI_VERSION + (getenv("NEWER_ABI") != NULL);
  kernel.arguments = getenv("ARGUMENTS");
  kernel.outputs = getenv("OUTPUTS");
  kernel.dims = getenv("DIMS");
  kernel.precision = getenv("PRECISION");
  kernel.device = getenv("DEVICE");
  return &kernel;
}
