/* A stand-in for libcuda.so.1 whose "device" memory is a separate block on the host. It shows that
 * tensors travel there and back, and nothing about a GPU. */
#include <stdlib.h>
#include <string.h>

enum { kOutOfMemory = 2, kIllegalAddress = 700, kMostQueued = 16 };

static int handle;
static int streams[2];
static int retained;
static int sticky_error;

/* Work runs only when something waits for its stream. */
static struct {
  void* stream;
  void (*function)(void*);
  void* data;
} queued[kMostQueued];

/* Of one stream, or of all for null. */
static void run_queued(const void* stream) {
  for (int i = 0; i < kMostQueued; ++i) {
    if (queued[i].function != NULL && (stream == NULL || queued[i].stream == stream)) {
      queued[i].function(queued[i].data);
      queued[i].function = NULL;
    }
  }
}

int cuLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  for (int i = 0; i < kMostQueued; ++i) {
    if (queued[i].function == NULL) {
      queued[i].stream = stream;
      queued[i].function = function;
      queued[i].data = data;
      return 0;
    }
  }
  return kOutOfMemory;
}

int cuInit(unsigned flags) {
  return (int)flags;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &handle;
  ++retained;
  return device;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  --retained;
  return device;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = retained > 0;
  return device;
}

int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = retained > 0 ? &handle : NULL;
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  return context != &handle;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = &handle;
  return 0;
}

/* Not the driver's: this is what an exception in a kernel does. */
void stand_in_break_context(void) {
  sticky_error = kIllegalAddress;
}

int cuCtxSetCurrent(void* context) {
  return context != &handle;
}

int cuStreamCreate(void** stream, unsigned flags) {
  static int made;
  *stream = &streams[made++ > 0];
  return (int)flags;
}

int cuStreamSynchronize(void* stream) {
  run_queued(stream);
  return sticky_error;
}

/* It has 10 GiB, which hold offsets past 2^31 in f32 but not past 2^32. */
int cuMemAlloc_v2(void** memory, size_t size) {
  *memory = size <= (size_t)10 << 30 ? malloc(size) : NULL;
  return *memory == NULL ? kOutOfMemory : 0;
}

int cuMemFree_v2(void* memory) {
  free(memory);
  return 0;
}

int cuMemcpyHtoD_v2(void* device, const void* host, size_t size) {
  memcpy(device, host, size);
  return sticky_error;
}

int cuMemcpyDtoH_v2(void* host, const void* device, size_t size) {
  memcpy(host, device, size);
  return sticky_error;
}

int cuMemcpyDtoHAsync_v2(void* host, const void* device, size_t size, void* stream) {
  run_queued(stream);
  return cuMemcpyDtoH_v2(host, device, size);
}

/* With POISON set, a process's context breaks for good after a few calls. */
int cuCtxSynchronize(void) {
  static int calls;
  run_queued(NULL);
  return getenv("POISON") != NULL && ++calls > 4 ? kIllegalAddress : sticky_error;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kIllegalAddress ? "illegal address" : "another error";
  return 0;
}
