// The state behind the CUDA calls in this folder, which are those that torch, Triton and
// cuda-bindings make. The headers declare them, and so export them.
#pragma once
#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <deque>
#include <mutex>
#include <utility>

#include "../ptx/grid.hpp"

#define EXPORT extern "C" [[gnu::visibility("default")]]

// The same fields as in site/simulated_gpu/device.py.
struct Card {
  const char* name;
  int arch, multiprocessors, threads_per_multiprocessor, shared_kib, l2_mib, memory_gib;

  u64 memory_bytes() const { return u64(memory_gib) << 30; }
};

using Work = std::function<void()>;

struct Graph {
  u64 id;
  bool strict;  // captured in the default mode, which forbids unsafe calls on every thread
  bool broken = false;
  std::vector<Work> nodes;
};

// Work stays in its stream until something needs it, so a missing wait reads stale bytes.
struct Stream {
  int device;
  std::deque<Work> queue;
  u64 submitted = 0;
  Graph* capture = nullptr;

  void submit(Work work);
  void finish(u64 count = ~0ull);  // the first `count` that were ever submitted
};

struct Context {
  int device;
  bool active = false;
};

struct Machine {
  std::recursive_mutex lock;
  Card card;
  Memory memory;
  std::deque<Context> contexts;  // one for each device
  std::deque<Stream> streams;    // first each device's default stream
  std::vector<Graph*> captures;
  bool counts_only = false;  // torch's own kernels are logged and not run, and memory starts zeroed
  bool undoable = false;     // the work that is running belongs to a capture
  u64 most_blocks = ~0ull;   // a launch with more is checked and not run
  std::string log;
  int fault = 0;

  void finish_all();
  void note(const char* kind, const std::string& name = "", u64 bytes = 0);
  u8* to_write(u64 address);
};

// Never destroyed: other libraries call in while the process ends.
inline Machine& machine = *new Machine;
inline thread_local Context* current_context;

// Whether the log is being kept. Python reads it for each operator, which a call would slow.
EXPORT bool simgpu_counting;

inline std::lock_guard<std::recursive_mutex> locked() { return std::lock_guard(machine.lock); }

// As the runtime does, gives a thread with no context the first device's. Returns the device.
int enter_context();
Stream& stream_of(const void* handle, int device = enter_context());

cudaError_t fail(int code);                              // keeps it for cudaGetLastError
CUresult refuse(CUresult code, const std::string& why);  // prints the reason

// A kernel's fault is reported once, by the next wait, so that later tests can go on.
cudaError_t take_fault();

// For a call that a capture does not allow: ruins each one and returns the error.
cudaError_t break_captures();
bool capture_forbids_unsafe_calls();
