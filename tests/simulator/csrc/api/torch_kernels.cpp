// torch's own kernels hold no PTX to run. Python stands in for their operators, or, where only
// counts are wanted, lets them be launched and logged.
#include "machine.hpp"

namespace {

struct Configuration {
  dim3 blocks, threads;
  size_t shared_bytes;
  void* stream;
};

thread_local Configuration pushed;
auto& kernel_names = *new std::unordered_map<const void*, const char*>;

cudaError_t launch_torch_kernel(const void* kernel) {
  const auto held = locked();
  enter_context();
  const auto found = kernel_names.find(kernel);
  const std::string name = found == kernel_names.end() ? "unnamed" : found->second;
  machine.note("torch", name);
  const bool only_sleeps = name.find("spin_kernel") != std::string::npos;
  if (machine.counts_only || only_sleeps) return cudaSuccess;
  return fail(refuse(CUDA_ERROR_NOT_SUPPORTED, "torch's own kernel has no stand-in: " + name));
}

}  // namespace

// What nvcc's generated code calls.
EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

EXPORT void __cudaRegisterFatBinaryEnd(void**) {}
EXPORT void __cudaUnregisterFatBinary(void**) {}
EXPORT void __cudaRegisterVar() {}

EXPORT void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  const auto held = locked();
  kernel_names[stub] = name;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t shared_bytes,
                                            void* stream) {
  pushed = {blocks, threads, shared_bytes, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* blocks, dim3* threads, size_t* shared_bytes,
                                              void** stream) {
  *blocks = pushed.blocks;
  *threads = pushed.threads;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** out, const void* stub) {
  *out = stub;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t,
                                      cudaStream_t) {
  return launch_torch_kernel(kernel);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch_torch_kernel(kernel);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void**) {
  return launch_torch_kernel(kernel);
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// These two give plausible values, from which torch's host code sizes its grids.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->numRegs = 32;
  out->maxThreadsPerBlock = 1024;
  out->binaryVersion = out->ptxVersion = machine.card.arch;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void*, int,
                                                                   size_t, unsigned) {
  *out = 4;
  return cudaSuccess;
}
