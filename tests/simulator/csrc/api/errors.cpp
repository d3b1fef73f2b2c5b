// Error codes and their words.
#include <cstdio>

#include "machine.hpp"

static thread_local int last_error;

cudaError_t fail(int code) {
  if (code) last_error = code;
  return cudaError_t(code);
}

CUresult refuse(CUresult code, const std::string& why) {
  fprintf(stderr, "simgpu: %s\n", why.c_str());
  return code;
}

cudaError_t take_fault() { return fail(std::exchange(machine.fault, 0)); }
cudaError_t cudaGetLastError() { return cudaError_t(std::exchange(last_error, 0)); }
cudaError_t cudaPeekAtLastError() { return cudaError_t(last_error); }

const char* cudaGetErrorString(cudaError_t code) {
  switch (code) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorDeviceUninitialized: return "invalid device context";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default: return "an error that the simulator describes on stderr";
  }
}

const char* cudaGetErrorName(cudaError_t code) { return cudaGetErrorString(code); }

CUresult cuGetErrorString(CUresult code, const char** out) {
  *out = cudaGetErrorString(cudaError_t(code));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** out) { return cuGetErrorString(code, out); }
