// Lets a C++ compiler run the CUDA kernels on a CPU, for the tests. Each thread of a block is a
// fiber, and a barrier or a shuffle yields to the others. It comes after cpu_builtins.hpp.
#include <ucontext.h>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx;

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }
static float approximate_sqrt(float x) { return sqrtf(flushed(x)); }
static float approximate_div(float a, float b) { return flushed(flushed(a) * flushed(1 / flushed(b))); }

namespace shim {
constexpr int MAX_THREADS = 256, STACK = 1 << 16;
static ucontext_t scheduler, fibers[MAX_THREADS];
static char stacks[MAX_THREADS][STACK];
static long long waits[MAX_THREADS];  // how many barriers each thread has reached
static bool finished[MAX_THREADS];
static void (*kernel)(void**);
static void** arguments;

static void run_thread() { kernel(arguments), finished[threadIdx.x] = true; }

template <class... Args> void call(void (*function)(Args...), void** pointers) {
  struct InOrder { InOrder(void (*f)(Args...), Args... args) { f(args...); } };
  InOrder{function, *(Args*)*pointers++...};
}

static void launch(void (*function)(void**), unsigned blocks, unsigned threads, void** pointers) {
  kernel = function, arguments = pointers;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned i = 0; i < threads; ++i) {
      if (!fibers[i].uc_link) getcontext(fibers + i);
      fibers[i].uc_stack = {stacks[i], 0, STACK}, fibers[i].uc_link = &scheduler;
      makecontext(fibers + i, run_thread, 0);
      finished[i] = false, waits[i] = 0;
    }
    for (bool running = true; running;) {
      running = false;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        if (!finished[threadIdx.x]) running = true, swapcontext(&scheduler, fibers + threadIdx.x);
    }
  }
}
}  // namespace shim

static void __syncthreads() { ++shim::waits[threadIdx.x], swapcontext(shim::fibers + threadIdx.x, &shim::scheduler); }

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  static T offered[shim::MAX_THREADS];
  offered[threadIdx.x] = x;
  __syncthreads();
  if (shim::waits[threadIdx.x ^ distance] < shim::waits[threadIdx.x]) __builtin_trap();  // it left early
  x = offered[threadIdx.x ^ distance];
  __syncthreads();
  return x;
}

// A kernel's handle is the address of a function that launches it.
#define SHIM_KERNEL(name)                                                                   \
  extern "C" void launch_##name(unsigned blocks, unsigned threads, void** pointers) {       \
    shim::launch([](void** p) { shim::call(name, p); }, blocks, threads, pointers);         \
  }
