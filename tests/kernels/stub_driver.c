/* A stand-in for libcuda with one H100 that runs nothing. It refuses the descriptors and launches
   that the driver's documentation rules out, and shows each launch to an optional callback. */
#include <stdint.h>
#include <string.h>

#include "cuda.h"

#define SHARED_LIMIT 232448
#define REQUIRE(condition) \
  if (!(condition)) return reason = "the stub driver requires " #condition, CUDA_ERROR_INVALID_VALUE

static __thread const char *reason = "";
static __thread CUcontext context; /* As in CUDA, a new thread has none. */
static uintptr_t functions;
void (*on_launch)(CUfunction, unsigned programs, unsigned threads, unsigned shared, CUstream, void **);

CUresult cuGetErrorString(CUresult code, const char **text) { return *text = reason, 0; }
CUresult cuDriverGetVersion(int *version) { return *version = 13000, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { return *out = (void *)1, 0; }
CUresult cuCtxGetCurrent(CUcontext *out) { return *out = context, 0; }
CUresult cuCtxSetCurrent(CUcontext given) { return context = given, 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 0, 0; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (void *)1, 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return 0; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = (CUfunction)__atomic_add_fetch(&functions, 1, __ATOMIC_RELAXED), 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  return *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  return *value = name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? SHARED_LIMIT : 1, 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
  return *(CUdeviceptr *)value = pointer, 0;
}

/* The map holds its own description, so that two maps are equal if they describe the same. */
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
    const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
    const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const unsigned widths[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  uint64_t words[16] = {(uint64_t)address}; /* Triton edits the second word, which stays empty. */
  REQUIRE(context);
  REQUIRE((uintptr_t)map % 64 == 0);
  REQUIRE(address && (uintptr_t)address % 16 == 0);
  REQUIRE(rank >= 1 && rank <= 5);
  REQUIRE(type < sizeof widths / sizeof *widths);
  REQUIRE(box[0] * widths[type] % 16 == 0);
  REQUIRE(!swizzle || box[0] * widths[type] <= 16u << swizzle);
  words[2] = type | rank << 8 | swizzle << 16 | fill << 24;
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(sizes[i] >= 1 && sizes[i] <= 1ull << 32);
    REQUIRE(box[i] >= 1 && box[i] <= 256);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
    words[3 + i] = sizes[i] << 16 | box[i];
    words[8 + i] = i ? strides[i - 1] : 0;
  }
  memcpy(map, words, sizeof words);
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **params, void **more) {
  REQUIRE(context);
  REQUIRE(function && (uintptr_t)function <= functions);
  REQUIRE(c->gridDimX >= 1 && c->gridDimX < 1u << 31);
  REQUIRE(c->gridDimY == 1 && c->gridDimZ == 1);
  REQUIRE(c->blockDimX >= 32 && c->blockDimX <= 1024);
  REQUIRE(c->sharedMemBytes <= SHARED_LIMIT);
  if (on_launch) on_launch(function, c->gridDimX, c->blockDimX, c->sharedMemBytes, c->hStream, params);
  return 0;
}
