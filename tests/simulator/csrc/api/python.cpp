// What site/simulated_gpu and counting.py call.
#include "machine.hpp"

bool simgpu_counting = false;

void Machine::note(const char* kind, const std::string& name, u64 bytes) {
  const auto held = locked();
  if (simgpu_counting) log += kind + ("\t" + name) + "\t" + std::to_string(bytes) + "\n";
}

// Called once, before anything else.
EXPORT void simgpu_set_up(const Card* card, int devices, bool counts_only) {
  machine.card = *card;
  machine.counts_only = counts_only;
  for (int device = 0; device < devices; ++device) {
    machine.contexts.push_back({device});
    machine.streams.push_back({device});
  }
}

EXPORT void simgpu_address_space(u64* base, u64* size, u8** bytes) {
  *base = machine.memory.base();
  *size = Memory::kSpan;
  *bytes = machine.memory.bytes_of(*base);
}

// Runs the work that comes before one of torch's operators. Returns its fault, if it has one,
// or -1 if the stream is being captured.
EXPORT int simgpu_catch_up(int device, void* handle) {
  const auto held = locked();
  enter_context();
  machine.contexts[device].active = true;
  Stream& stream = stream_of(handle, device);
  stream.finish();
  return machine.fault ? std::exchange(machine.fault, 0) : stream.capture ? -1 : 0;
}

EXPORT void simgpu_add_node(void* handle, void (*replay)()) {
  const auto held = locked();
  stream_of(handle).capture->nodes.push_back(replay);
}

EXPORT void simgpu_save(u64 address) {
  const auto held = locked();
  machine.memory.save(address);
}

EXPORT void simgpu_clear(u64 address, u64 size) { machine.memory.clear(address, size); }
EXPORT void simgpu_limit_blocks(u64 most) { machine.most_blocks = most; }
EXPORT void simgpu_note(const char* kind, const char* name, u64 bytes) {
  machine.note(kind, name, bytes);
}

// Starts or stops the log, and returns what it held: a kind, a name and bytes on each line.
EXPORT const char* simgpu_set_counting(bool counting) {
  const auto held = locked();
  static std::string taken;
  machine.finish_all();
  simgpu_counting = counting;
  taken = std::exchange(machine.log, "");
  return taken.c_str();
}
