// Allocating, copying and filling memory.
#include "machine.hpp"

u8* Machine::to_write(u64 address) {
  if (undoable) memory.save(address);
  return memory.bytes_of(address);
}

cudaError_t cudaMemGetInfo(size_t* spare, size_t* total) {
  const auto held = locked();
  *total = machine.card.memory_bytes();
  *spare = *total - std::min(*total, machine.memory.used_on(enter_context()));
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** out, size_t size) {
  const auto held = locked();
  if (capture_forbids_unsafe_calls()) return break_captures();
  *out = nullptr;
  if (size && size <= machine.card.memory_bytes()) {
    *out = (void*)machine.memory.allocate(size, enter_context(), !machine.counts_only);
  }
  return fail(size && !*out ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaFree(void* address) {
  const auto held = locked();
  enter_context();
  if (!address) return cudaSuccess;
  if (capture_forbids_unsafe_calls()) return break_captures();
  machine.finish_all();
  return fail(machine.memory.release(u64(address)) ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  const auto held = locked();
  enter_context();
  if (capture_forbids_unsafe_calls()) return break_captures();
  machine.memory.pin(u64(address), size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) { return cudaFree(address); }

cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) {
  *out = aligned_alloc(Memory::kPage, (size / Memory::kPage + 1) * Memory::kPage);
  return *out ? cudaHostRegister(*out, size, 0) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* address) {
  const cudaError_t error = cudaHostUnregister(address);
  if (!error) free(address);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  const auto held = locked();
  *out = {};
  if (const Allocation* found = machine.memory.find(u64(address))) {
    out->type = found->device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    out->device = std::max(found->device, 0);
    out->devicePointer = (void*)address;
  }
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute which, CUdeviceptr address) {
  const auto held = locked();
  if (!machine.memory.find(address) || which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return CUDA_ERROR_INVALID_VALUE;
  *(u64*)out = address;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// As on a GPU, pageable host memory is used at once, and pinned memory when the stream gets there.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  const auto held = locked();
  const Memory& memory = machine.memory;
  Stream& stream = stream_of(handle);
  const u8* source = memory.bytes_of(u64(from));
  const u64 moved = size * (memory.on_device(u64(to)) + memory.on_device(u64(from)));
  auto copy = [=](const u8* bytes) {
    memmove(machine.to_write(u64(to)), bytes, size);
    machine.note("copy", "copy", moved);
  };
  if (stream.capture || (memory.find(u64(to)) && memory.find(u64(from)))) {
    stream.submit([=] { copy(source); });
  } else if (memory.find(u64(to))) {
    stream.submit([=, staged = std::vector(source, source + size)] { copy(staged.data()); });
  } else {
    stream.finish();
    copy(source);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, handle);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t handle) {
  const auto held = locked();
  stream_of(handle).submit([=] {
    memset(machine.to_write(u64(to)), value, size);
    machine.note("fill", "fill", size);
  });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}
