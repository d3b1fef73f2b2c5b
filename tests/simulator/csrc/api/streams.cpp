// Streams and events.
#include <ctime>

#include "machine.hpp"

void Stream::submit(Work work) {
  constexpr u64 kMostPending = 1024;
  if (capture) {
    // Captured work runs, since torch's stand-ins need real values, and is undone at the end.
    machine.undoable = true;
    work();
    machine.undoable = false;
    capture->nodes.push_back([work] {
      const auto held = locked();
      work();
    });
    return;
  }
  queue.push_back(std::move(work));
  ++submitted;
  if (simgpu_counting) finish();  // which keeps the log in order
  if (queue.size() > kMostPending) finish(submitted - kMostPending);
}

void Stream::finish(u64 count) {
  while (!queue.empty() && submitted - queue.size() < count) {
    const Work work = std::move(queue.front());
    queue.pop_front();
    work();
  }
}

void Machine::finish_all() {
  for (Stream& stream : streams) stream.finish();
}

static bool is_default_stream(const void* handle) {
  return u64(handle) <= u64(cudaStreamPerThread);
}

Stream& stream_of(const void* handle, int device) {
  return is_default_stream(handle) ? machine.streams[device] : *(Stream*)handle;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  const auto held = locked();
  *out = (cudaStream_t)&machine.streams.emplace_back(Stream{enter_context()});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) {
  return cudaStreamCreateWithPriority(out, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* out) {
  *out = 0;
  return cudaSuccess;
}

// A query finds the work done, as it would sooner or later. It does not count as a wait.
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const auto held = locked();
  if (stream_of(handle).capture) return break_captures();
  stream_of(handle).finish();
  return take_fault();
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  machine.note("wait");
  return cudaStreamQuery(handle);
}

cudaError_t cudaDeviceSynchronize() {
  const auto held = locked();
  machine.note("wait");
  if (!machine.captures.empty()) return break_captures();
  machine.finish_all();
  return take_fault();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
  const auto held = locked();
  stream_of(handle).submit([=] { function(data); });
  return cudaSuccess;
}

namespace {

// A place in a stream.
struct Event {
  Stream* stream = nullptr;
  u64 count = 0;
  Graph* capture = nullptr;
  double milliseconds = 0;  // the host's clock when the stream got there

  cudaError_t reach() const {
    const auto held = locked();
    if (stream) stream->finish(count);
    return fail(capture ? cudaErrorCapturedEvent : cudaSuccess);
  }
};

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) {
  *out = (cudaEvent_t) new Event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }  // queued work may still name it

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t queue, unsigned) {
  const auto held = locked();
  Event* event = (Event*)handle;
  Stream& stream = stream_of(queue);
  *event = {&stream, stream.submitted + !stream.capture, stream.capture};
  stream.submit([=] {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  });
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t queue) {
  return cudaEventRecordWithFlags(handle, queue, 0);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  machine.note("wait");
  return ((Event*)handle)->reach();
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const auto held = locked();
  return capture_forbids_unsafe_calls() ? break_captures() : ((Event*)handle)->reach();
}

cudaError_t cudaEventElapsedTime(float* out, cudaEvent_t start, cudaEvent_t end) {
  const Event &first = *(Event*)start, &last = *(Event*)end;
  first.reach();
  last.reach();
  *out = last.milliseconds - first.milliseconds;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t queue, cudaEvent_t handle, unsigned) {
  const auto held = locked();
  Stream& stream = stream_of(queue);
  const Event event = *(Event*)handle;
  const bool joins_capture =
      std::count(machine.captures.begin(), machine.captures.end(), event.capture);
  if (joins_capture ? is_default_stream(queue) : stream.capture && event.stream) {
    break_captures();
    return fail(joins_capture ? cudaErrorStreamCaptureImplicit : cudaErrorStreamCaptureIsolation);
  }
  if (joins_capture)
    stream.capture = event.capture;
  else if (event.stream)
    stream.submit([=] { event.stream->finish(event.count); });
  return cudaSuccess;
}
