/* A stand-in for the CUDA runtime, over that for the driver. It keeps the last error, and refuses
 * the launches that a GPU would. */
#include <stddef.h>

enum { kInvalidValue = 1, kInvalidConfiguration = 9 };
/* What every GPU allows a kernel that has not asked for more shared memory. */
enum { kMostRows = 65535, kMostThreads = 1024, kMostSharedBytes = 48 * 1024 };

int cuDevicePrimaryCtxRetain(void** context, int device);

static int last_error;

int cudaGetLastError(void) {
  const int error = last_error;
  last_error = 0;
  return error;
}

const char* cudaGetErrorString(int error) {
  return error == kInvalidValue ? "invalid argument" : "invalid configuration argument";
}

/* Returns the launch's error. */
int stand_in_admit(unsigned columns, unsigned rows, unsigned threads, size_t shared_bytes) {
  static void* context;
  if (context == NULL) {
    cuDevicePrimaryCtxRetain(&context, 0);
  }
  if (columns == 0 || rows == 0 || rows > kMostRows || threads == 0 || threads > kMostThreads) {
    return last_error = kInvalidConfiguration;
  }
  return shared_bytes > kMostSharedBytes ? (last_error = kInvalidValue) : 0;
}
