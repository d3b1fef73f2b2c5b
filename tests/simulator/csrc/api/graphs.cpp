// Capturing and replaying CUDA graphs.
#include "machine.hpp"

static thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

cudaError_t break_captures() {
  for (Graph* graph : machine.captures) graph->broken = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

// The driver then refuses to allocate, free or query, unless the thread has relaxed its own mode.
bool capture_forbids_unsafe_calls() {
  return capture_mode == cudaStreamCaptureModeGlobal &&
         std::any_of(machine.captures.begin(), machine.captures.end(),
                     [](Graph* graph) { return graph->strict; });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const auto held = locked();
  static u64 last_id = 0;
  machine.finish_all();
  stream_of(handle).capture = new Graph{++last_id, mode == cudaStreamCaptureModeGlobal};
  machine.captures.push_back(stream_of(handle).capture);
  return take_fault();
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* out) {
  const auto held = locked();
  Graph* graph = stream_of(handle).capture;
  if (!graph) return fail(cudaErrorIllegalState);
  for (Stream& stream : machine.streams) {
    if (stream.capture == graph) stream.capture = nullptr;
  }
  std::erase(machine.captures, graph);
  machine.memory.restore_saved();
  *out = graph->broken ? nullptr : (cudaGraph_t)graph;
  return fail(graph->broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* out,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const auto held = locked();
  Graph* graph = stream_of(handle).capture;
  *status = !graph          ? cudaStreamCaptureStatusNone
            : graph->broken ? cudaStreamCaptureStatusInvalidated
                            : cudaStreamCaptureStatusActive;
  if (id && graph) *id = graph->id;
  if (out) *out = (cudaGraph_t)graph;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(handle, (cudaStreamCaptureStatus*)status));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  *out = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(out, graph, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = ((Graph*)graph)->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Nodes run without the lock. Some need the GIL, whose holder may be waiting for the lock.
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  {
    const auto held = locked();
    stream_of(handle).finish();
  }
  for (const Work& work : ((Graph*)graph)->nodes) work();
  return cudaSuccess;
}
