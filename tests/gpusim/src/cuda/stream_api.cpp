// CUDA API: streams and events.
#include "cuda/capture.h"
#include "cuda/device.h"
#include "cuda/stream.h"

struct CUevent_st {
  const int device;
  const bool timed;
  std::shared_ptr<gpusim::Marker> marker;  // From the last record. Other threads may query it.
};

using namespace gpusim;

namespace {

cudaError_t checkHostMayWait(const std::shared_ptr<Graph>& graph, cudaError_t errorIfCaptured) {
  if (!graph)
    return checkAllowedDuringCapture();
  graph->invalidated = true;
  return fail(errorIfCaptured);
}

}  // namespace

GPUSIM_API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least)
    *least = 0;
  if (greatest)
    *greatest = -5;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  if (auto error = enter(__func__))
    return error;
  *stream = reinterpret_cast<cudaStream_t>(&Stream::create(currentDevice(), priority));
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

GPUSIM_API cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}

GPUSIM_API cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (auto error = forkError())
    return error;
  Stream::from(stream).retire();
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Stream::from(stream).priority;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaStreamQuery(cudaStream_t handle) {
  if (auto error = pendingError(__func__))
    return error;
  Stream& stream = Stream::from(handle);
  if (auto error = checkHostMayWait(stream.capture, cudaErrorStreamCaptureUnsupported))
    return error;
  return stream.idle() ? cudaSuccess : cudaErrorNotReady;
}

GPUSIM_API cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (auto error = forkError())
    return error;
  Stream& stream = Stream::from(handle);
  if (auto error = checkHostMayWait(stream.capture, cudaErrorStreamCaptureUnsupported))
    return error;
  stream.mark()->wait();
  return pendingError(__func__);
}

GPUSIM_API cudaError_t cudaDeviceSynchronize() {
  if (auto error = enter(__func__))
    return error;
  if (auto error = checkAllowedDuringCapture())
    return error;
  Stream::synchronizeDevice(currentDevice());
  return pendingError(__func__);
}

GPUSIM_API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (auto error = pendingError(__func__))
    return error;
  if (!event)
    return fail(cudaErrorInvalidResourceHandle);
  if (auto marker = std::atomic_load(&event->marker))
    Stream::from(stream).waitFor(marker);
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  if (auto error = pendingError(__func__))
    return error;
  Stream::from(stream).enqueue([=] { function(data); });
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data, unsigned) {
  Stream::from(stream).enqueue([=] { callback(stream, cudaSuccess, data); });
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (auto error = enter(__func__))
    return error;
  *event = new CUevent_st{currentDevice(), !(flags & cudaEventDisableTiming), nullptr};
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

GPUSIM_API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  if (auto error = forkError())
    return error;
  delete event;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  if (auto error = pendingError(__func__))
    return error;
  Stream& stream = Stream::from(handle);
  if (!event || event->device != stream.device)
    return fail(cudaErrorInvalidResourceHandle);
  std::atomic_store(&event->marker, stream.mark(event->timed));
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags & cudaEventRecordExternal)
    return fail(cudaErrorNotSupported);
  return cudaEventRecord(event, stream);
}

GPUSIM_API cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto marker = std::atomic_load(&event->marker);
  if (!marker)
    return cudaSuccess;
  if (auto error = checkHostMayWait(marker->graph, cudaErrorCapturedEvent))
    return error;
  bool reached = marker->reached;  // Read first: a device that fails drops its work, which reaches every marker.
  if (auto error = pendingError(__func__))
    return error;
  return reached ? cudaSuccess : cudaErrorNotReady;
}

GPUSIM_API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (auto error = forkError())
    return error;
  auto marker = std::atomic_load(&event->marker);
  if (!marker)
    return cudaSuccess;
  if (auto error = checkHostMayWait(marker->graph, cudaErrorCapturedEvent))
    return error;
  marker->wait();
  return pendingError(__func__);
}

GPUSIM_API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (auto error = pendingError(__func__))
    return error;
  auto from = std::atomic_load(&start->marker);
  auto to = std::atomic_load(&end->marker);
  if (!from || !to || !start->timed || !end->timed)
    return fail(cudaErrorInvalidResourceHandle);
  if (from->graph || to->graph)
    return fail(cudaErrorCapturedEvent);
  if (!from->reached || !to->reached)
    return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(to->time - from->time).count();
  return cudaSuccess;
}
