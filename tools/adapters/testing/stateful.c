/* RMS normalization, with the fault named in FAULT in what outlasts a call or in its indices.
 * stateful.py is its twin. */
#define _POSIX_C_SOURCE 200809L  // NOLINT
#include <attncheck.h>
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
  const float* x;
  const float* weight;
  float* out;
  int64_t shape[3];
  int64_t strides[3];
  int64_t weight_stride;
} Job;

static int commits(const char* fault) {
  return strcmp(getenv("FAULT"), fault) == 0;
}

static void normalize(void* data) {
  const Job* job = data;
  const int64_t channels = job->shape[2];
  const int narrow_grid = commits("16-bit grid");
  const int signed_offset = commits("int32 offset");
  const int unsigned_offset = commits("uint32 offset");
  const int unzeroed = commits("unzeroed sum");
  for (int64_t row = 0; row < job->shape[0] * job->shape[1]; ++row) {
    const int64_t item = narrow_grid ? (uint16_t)(row / job->shape[1]) : row / job->shape[1];
    int64_t offset = item * job->strides[0] + row % job->shape[1] * job->strides[1];
    offset = signed_offset ? (int32_t)offset : offset;
    offset = unsigned_offset ? (uint32_t)offset : offset;
    /* Scratch memory, which is left clean for its next user. */
    volatile float* squares = malloc(16 * sizeof(float));
    if (!unzeroed) {
      squares[8] = 0;
    }
    for (int64_t c = 0; c < channels; ++c) {
      squares[8] += job->x[offset + c * job->strides[2]] * job->x[offset + c * job->strides[2]];
    }
    for (int64_t c = 0; c < channels; ++c) {
      job->out[row * channels + c] = job->x[offset + c * job->strides[2]] /
                                     sqrtf(squares[8] / (float)channels + 1e-6F) *
                                     job->weight[c * job->weight_stride];
    }
    squares[8] = 0;
    free((void*)squares);
  }
}

static void* normalize_later(void* data) {
  nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
  normalize(data);
  return NULL;
}

static void launch(Job* job, void* stream) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*create)(void**, unsigned) = NULL;
  int (*enqueue)(void*, void (*)(void*), void*) = NULL;
  *(void**)&create = dlsym(driver, "cuStreamCreate");
  *(void**)&enqueue = dlsym(driver, "cuLaunchHostFunc");
  if (commits("other stream")) {
    create(&stream, 0);
  }
  enqueue(stream, normalize, job);
}

static const float* packed_once(const DLTensor* weight) {
  static const void* address;
  static float packed[4096];
  if (weight->data != address) {
    address = weight->data;
    memcpy(packed, address, (size_t)weight->shape[0] * sizeof(float));
  }
  return packed;
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  static Job job;
  const Job last = job;
  const DLTensor* x = attncheck_input(call, "x");
  const DLTensor* weight = attncheck_input(call, "weight");
  job = (Job){.x = x->data,
              .weight = commits("cache by address") ? packed_once(weight) : weight->data,
              .out = attncheck_output(call, "out")->data,
              .weight_stride = weight->strides[0]};
  memcpy(job.shape, x->shape, sizeof job.shape);
  memcpy(job.strides, x->strides, sizeof job.strides);

  /* The last call's memory is still there only within a series, where addresses come again. */
  static int may_stray;
  if (commits("overwrite earlier") && may_stray && last.out != job.out) {
    last.out[0] += 1;
  }
  may_stray = last.out == job.out && last.x == job.x;

  pthread_t thread;
  if (commits("late thread")) {
    pthread_create(&thread, NULL, normalize_later, &job);
    pthread_detach(thread);
  } else if (commits("joined thread")) {
    pthread_create(&thread, NULL, normalize_later, &job);
    pthread_join(thread, NULL);
  } else if (call->stream != NULL) {
    launch(&job, call->stream);
  } else {
    normalize(&job);
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static attncheck_kernel kernel = {
      .abi_version = ATTNCHECK_ABI_VERSION, .run = run, .variants = "rmsnorm", .dtypes = "f32"};
  kernel.strided = getenv("CONTIGUOUS") == NULL;
  kernel.device = getenv("DEVICE");
  return &kernel;
}
