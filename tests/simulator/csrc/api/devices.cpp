// The driver's version and entry points, the cards' properties, and contexts.
#include <dlfcn.h>

#include <cstdio>

#include "machine.hpp"

constexpr int kVersion = 13000;  // whichever release of CUDA 13 the headers come from

// For the calls that only answer a question.
template <class T, class Value> static CUresult answer(T* out, Value value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

static bool is_device(int index) { return size_t(index) < machine.contexts.size(); }

int enter_context() {
  if (!current_context) current_context = &machine.contexts[0];
  current_context->active = true;
  return current_context->device;
}

static int attribute(int which) {
  const Card& card = machine.card;
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return (card.shared_kib + (card.arch > 75)) << 10;
    case cudaDevAttrWarpSize: return kLanes;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMultiProcessorCount: return card.multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.threads_per_multiprocessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return card.threads_per_multiprocessor == 2048 ? 32 : 16;
    case cudaDevAttrComputeCapabilityMajor: return card.arch / 10;
    case cudaDevAttrComputeCapabilityMinor: return card.arch % 10;
    case cudaDevAttrL2CacheSize: return card.l2_mib << 20;
    case cudaDevAttrUnifiedAddressing: return 1;
    // An H100's, on every card. Inductor divides by them.
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* out) { return answer(out, kVersion); }
CUresult cuDeviceGetCount(int* out) { return answer(out, machine.contexts.size()); }
CUresult cuDeviceGet(CUdevice* out, int index) {
  return is_device(index) ? answer(out, index) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute which, CUdevice) {
  return answer(out, attribute(which));
}

// NVIDIA's own libraries need these private tables, so none of them starts.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char* name, void** out, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* found = dlsym(self, (name + std::string("_v2")).c_str());
  if (!found) found = dlsym(self, name);
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return answer(out, found ? found : (void*)unsupported);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  machine.contexts[device].active = true;
  return answer(out, &machine.contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return is_device(device) ? answer(active, machine.contexts[device].active)
                           : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current_context, context); }
CUresult cuCtxGetCurrent(CUcontext* out) { return answer(out, current_context); }
CUresult cuCtxGetDevice(CUdevice* out) {
  return current_context ? answer(out, current_context->device) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxGetLimit(size_t* out, CUlimit) { return answer(out, 1 << 20); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return fail(cuGetProcAddress(name, out, 0, 0, (CUdriverProcAddressQueryResult*)status));
}

cudaError_t cudaDriverGetVersion(int* out) { return fail(answer(out, kVersion)); }
cudaError_t cudaRuntimeGetVersion(int* out) { return fail(answer(out, kVersion)); }
cudaError_t cudaGetDeviceCount(int* out) { return fail(cuDeviceGetCount(out)); }
cudaError_t cudaGetDevice(int* out) {
  return fail(answer(out, current_context ? current_context->device : 0));
}
cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr which, int) {
  return fail(answer(out, attribute(which)));
}
cudaError_t cudaDeviceCanAccessPeer(int* out, int, int) { return fail(answer(out, false)); }

cudaError_t cudaSetDevice(int device) {
  return fail(cuDevicePrimaryCtxRetain((CUcontext*)&current_context, device));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  *out = {};
  snprintf(out->name, sizeof out->name, "Simulated %s", machine.card.name);
  out->totalGlobalMem = machine.card.memory_bytes();
  out->major = attribute(cudaDevAttrComputeCapabilityMajor);
  out->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  out->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; ++axis) {
    out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}
