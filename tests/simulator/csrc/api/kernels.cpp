// Loading and launching the kernels that Triton and NVRTC compile.
#include <elf.h>

#include <fstream>

#include "machine.hpp"

namespace {

constexpr int kUnloaded = -1;
constexpr std::string_view kPtxMark = "//simgpu";  // see site/simulated_gpu/adapters.py

// What the machine code needs for each thread.
struct Usage {
  int registers = 0;
  int stack_bytes = 0;
};

struct Module {
  int device;
  Program program;
  std::map<std::string, Usage> usage;
};

struct Function {
  const Module* module;
  const Routine* kernel;
  Usage usage;
  int most_shared_bytes = 48 << 10;

  u32 most_threads() const {
    const int allotted = std::max(1, (usage.registers + 7) / 8 * 8);
    return std::min<u32>(kernel->most_threads, 65536 / allotted / kLanes * kLanes);
  }
};

// A cubin's .nv.info is a list of records: a format, an attribute, a length, and then the data.
std::map<std::string, Usage> read_usage(const char* cubin) {
  constexpr char kFormatWithData = 4, kRegisterCount = 0x2f, kStackSize = 0x12;
  const auto& head = *(const Elf64_Ehdr*)cubin;
  const auto* sections = (const Elf64_Shdr*)(cubin + head.e_shoff);
  std::map<std::string, Usage> usage;
  for (const Elf64_Shdr* info = sections; info < sections + head.e_shnum; ++info) {
    if (strcmp(cubin + sections[head.e_shstrndx].sh_offset + info->sh_name, ".nv.info")) continue;
    const Elf64_Shdr& table = sections[info->sh_link];
    const auto* symbols = (const Elf64_Sym*)(cubin + table.sh_offset);
    const char* names = cubin + sections[table.sh_link].sh_offset;
    const char* record = cubin + info->sh_offset;
    for (const char* end = record + info->sh_size; record < end;) {
      const u32* data = (const u32*)(record + 4);  // a symbol and a value
      if (record[1] == kRegisterCount) usage[names + symbols[data[0]].st_name].registers = data[1];
      if (record[1] == kStackSize) usage[names + symbols[data[0]].st_name].stack_bytes = data[1];
      record += 4 + (record[0] == kFormatWithData ? *(const u16*)(record + 2) : 0);
    }
  }
  return usage;
}

const char* end_of(const char* cubin) {
  const auto& head = *(const Elf64_Ehdr*)cubin;
  return cubin + std::max(head.e_shoff + head.e_shnum * head.e_shentsize,
                          head.e_phoff + head.e_phnum * head.e_phentsize);
}

CUresult check(const Function& function, const Launch& launch) {
  const Routine& kernel = *function.kernel;
  auto refused = [&](CUresult code, const char* why) { return refuse(code, kernel.name + why); };
  if (function.module->device != launch.device || launch.device != current_context->device) {
    return refused(CUDA_ERROR_INVALID_HANDLE, " is unloaded, or of another device");
  }
  const auto [x, y, z] = launch.blocks;
  if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535) {
    return refused(CUDA_ERROR_INVALID_VALUE, " has a grid out of range");
  }
  const u32 threads = launch.threads[0] * launch.threads[1] * launch.threads[2];
  if (!threads || threads > function.most_threads() ||
      (kernel.required_threads && threads != kernel.required_threads)) {
    return refused(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, " has a wrong block");
  }
  if (launch.dynamic_shared_bytes > u64(function.most_shared_bytes)) {
    return refused(CUDA_ERROR_INVALID_VALUE, " asks for too much shared memory");
  }
  return CUDA_SUCCESS;
}

void execute(const Launch& launch) {
  Grid grid(launch, machine.memory, simgpu_counting, machine.undoable);
  try {
    grid.run();
  } catch (const Fault& fault) {
    const CUresult code = fault.kind == Fault::Kind::address     ? CUDA_ERROR_ILLEGAL_ADDRESS
                          : fault.kind == Fault::Kind::assertion ? CUDA_ERROR_ASSERT
                                                                 : CUDA_ERROR_NOT_SUPPORTED;
    machine.fault = refuse(code, launch.kernel->name + ": " + fault.what());
  }
  machine.note("kernel", launch.kernel->name, grid.bytes_moved());
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  if (!current_context)
    return refuse(CUDA_ERROR_INVALID_CONTEXT, "a module was loaded with no current context");
  Module module{current_context->device};
  const char* text = (const char*)image;
  if (!strncmp(text, ELFMAG, SELFMAG)) {
    module.usage = read_usage(text);
    text = end_of(text);
    if (strncmp(text, kPtxMark.data(), kPtxMark.size())) {
      return refuse(CUDA_ERROR_INVALID_IMAGE, "this cubin was compiled outside the simulator");
    }
  }
  try {
    module.program = parse(text);
  } catch (const std::exception& error) {
    return refuse(CUDA_ERROR_INVALID_PTX, std::string("cannot read this PTX: ") + error.what());
  }
  *out = (CUmodule) new Module(std::move(module));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* out, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(out, std::string(std::istreambuf_iterator<char>(file), {}).c_str());
}

// The module stays, so that a later launch of its kernels is caught.
CUresult cuModuleUnload(CUmodule module) {
  const auto held = locked();
  ((Module*)module)->device = kUnloaded;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule handle, const char* name) {
  const auto held = locked();
  Module* module = (Module*)handle;
  const auto found = module->program.routines.find(name);
  if (found == module->program.routines.end()) return CUDA_ERROR_NOT_FOUND;
  *out = (CUfunction) new Function{module, &found->second, module->usage[name]};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction handle) {
  const Function& function = *(Function*)handle;
  switch (which) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *out = function.usage.registers; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *out = function.usage.stack_bytes; break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *out = function.most_threads(); break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      *out = function.module->program.static_shared_bytes;
      break;
    default: *out = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) {
  constexpr int kAttributesOfCuda13_0 = 16;
  if (which >= kAttributesOfCuda13_0) return CUDA_ERROR_INVALID_VALUE;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value > machine.card.shared_kib << 10) return CUDA_ERROR_INVALID_VALUE;
  ((Function*)handle)->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                        unsigned x, unsigned y, unsigned z, unsigned shared_bytes, CUstream queue,
                        void** arguments, void**) {
  const auto held = locked();
  const Function& function = *(Function*)handle;
  if (!current_context) {
    return refuse(CUDA_ERROR_INVALID_CONTEXT,
                  function.kernel->name + " was launched with no current context");
  }
  Stream& stream = stream_of(queue);
  Launch launch{&function.module->program,      function.kernel, stream.device,
                {blocks_x, blocks_y, blocks_z}, {x, y, z},       shared_bytes};
  if (const CUresult refusal = check(function, launch)) return refusal;
  for (const Variable& each : function.kernel->parameters) {
    const u64 offset = each.address - kParameters;
    launch.parameters.resize(offset + each.bytes);
    memcpy(&launch.parameters[offset], *arguments++, each.bytes);
  }
  if (u64(blocks_x) * blocks_y * blocks_z > machine.most_blocks) return CUDA_SUCCESS;
  stream.submit([launch = std::move(launch)] { execute(launch); });
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, arguments, extra);
}
