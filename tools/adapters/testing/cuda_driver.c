/* A stand-in for libcuda.so.1 whose "device" memory is a separate block on the host. It shows that
 * tensors travel there and back, and nothing about a GPU. */
#include <stdlib.h>
#include <string.h>

enum { kIllegalAddress = 700 };

static int handle;

int cuInit(unsigned flags) {
  return (int)flags;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &handle;
  return device;
}

int cuCtxSetCurrent(void* context) {
  return context != &handle;
}

int cuStreamCreate(void** stream, unsigned flags) {
  *stream = &handle;
  return (int)flags;
}

int cuMemAlloc_v2(void** memory, size_t size) {
  *memory = malloc(size);
  return 0;
}

int cuMemFree_v2(void* memory) {
  free(memory);
  return 0;
}

int cuMemcpyHtoD_v2(void* device, const void* host, size_t size) {
  memcpy(device, host, size);
  return 0;
}

int cuMemcpyDtoH_v2(void* host, const void* device, size_t size) {
  memcpy(host, device, size);
  return 0;
}

/* With POISON set, a process's context breaks for good after a few calls. */
int cuCtxSynchronize(void) {
  static int calls;
  return getenv("POISON") != NULL && ++calls > 4 ? kIllegalAddress : 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kIllegalAddress ? "illegal address" : "another error";
  return 0;
}
