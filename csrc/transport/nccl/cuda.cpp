#include "transport/nccl/cuda.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/GPUTrace.h>

#include <map>

#include "base/per_process.h"
#include "transport/nccl/loaded_library.h"

namespace frnccl::cuda {
namespace {

constexpr unsigned kStreamNonBlocking = 1;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kHighestPriority = -100;  // CUDA clamps it to the device's range.

// How cudaDeviceProp begins in every version of CUDA, with ample room for the rest.
struct DeviceProperties {
  char name[256];
  unsigned char uuid[16];
  uint64_t rest[512];
};

struct Api {
  int (*streamIsCapturing)(void* stream, int* status);
  // Each version of CUDA has added optional results at the end.
  int (*streamGetCaptureInfo)(void* stream, int* status, unsigned long long* id, void*, void*, void*, void*);
  int (*eventRecord)(void* event, void* stream);
  int (*streamWaitEvent)(void* stream, void* event, unsigned flags);
  int (*exchangeCaptureMode)(int* mode);
  int (*streamCreateWithPriority)(void** stream, unsigned flags, int priority);
  int (*deviceGetPciBusId)(char* id, int size, int device);
  int (*getDeviceProperties)(DeviceProperties* properties, int device);
};

const Api& api() {
  static const Api loaded = [] {
    Api api{};
    auto libraries = {"libc10_cuda.so", "libtorch_cuda.so"};  // Lookup goes on into the runtime that they link.
    findLoaded(api.streamIsCapturing, "cudaStreamIsCapturing", libraries);
    for (const char* name : {"cudaStreamGetCaptureInfo", "cudaStreamGetCaptureInfo_v2"}) {
      if (!api.streamGetCaptureInfo) {
        findLoaded(api.streamGetCaptureInfo, name, libraries);
      }
    }
    findLoaded(api.eventRecord, "cudaEventRecord", libraries);
    findLoaded(api.streamWaitEvent, "cudaStreamWaitEvent", libraries);
    findLoaded(api.exchangeCaptureMode, "cudaThreadExchangeStreamCaptureMode", libraries);
    findLoaded(api.streamCreateWithPriority, "cudaStreamCreateWithPriority", libraries);
    findLoaded(api.deviceGetPciBusId, "cudaDeviceGetPCIBusId", libraries);
    findLoaded(api.getDeviceProperties, "cudaGetDeviceProperties", libraries);
    TORCH_CHECK(api.deviceGetPciBusId && api.streamIsCapturing && api.eventRecord && api.streamWaitEvent &&
                    api.exchangeCaptureMode && api.streamCreateWithPriority,
                "frnccl cannot find the CUDA runtime that this torch uses");
    return api;
  }();
  return loaded;
}

// c10 makes an event at its first use, and tells torch's stream sanitizer of each.
bool mayBypassTorch(const c10::Event& event) {
  return event.eventId() && !c10::impl::GPUTrace::get_trace();
}

struct SpareStreams {
  std::mutex mutex;
  std::multimap<std::pair<c10::DeviceIndex, bool>, c10::Stream> streams;
};

}  // namespace

const c10::impl::DeviceGuardImplInterface& runtime() {
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

void requireRuntime() {
  api();
}

bool isCapturing(void* stream) {
  int status = 0;
  int error = api().streamIsCapturing(stream, &status);
  TORCH_CHECK(error == 0, "cudaStreamIsCapturing failed with CUDA error ", error);
  return status != 0;
}

uint64_t captureId(void* stream) {
  int status = 0;
  unsigned long long id = 0;
  auto getInfo = api().streamGetCaptureInfo;
  return getInfo && getInfo(stream, &status, &id, nullptr, nullptr, nullptr, nullptr) == 0 && status != 0 ? id : 0;
}

c10::Stream takeStream(c10::Device device, bool highPriority) {
  SpareStreams& spare = PerProcess<SpareStreams>::get();
  std::unique_lock lock(spare.mutex);
  if (auto node = spare.streams.extract({device.index(), highPriority})) {
    return node.mapped();
  }
  lock.unlock();
  QueryGuard guard(device);
  void* handle = nullptr;
  int error = api().streamCreateWithPriority(&handle, kStreamNonBlocking, highPriority ? kHighestPriority : 0);
  TORCH_CHECK(error == 0, "cudaStreamCreateWithPriority failed with CUDA error ", error);
  // The id of a stream from outside torch is its handle, as in torch.cuda.ExternalStream.
  return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
}

void returnStream(c10::Stream stream, bool highPriority) {
  SpareStreams& spare = PerProcess<SpareStreams>::get();
  std::lock_guard lock(spare.mutex);
  spare.streams.emplace(std::pair(stream.device_index(), highPriority), stream);
}

int deviceCount() {
  return c10::impl::hasDeviceGuardImpl(c10::kCUDA) ? runtime().deviceCount() : 0;
}

bool hasContext(c10::Device device) {
  return at::detail::getCUDAHooks().hasPrimaryContext(device.index());
}

std::string busId(c10::Device device) {
  char id[32] = "";
  int error = api().deviceGetPciBusId(id, sizeof id, device.index());
  TORCH_CHECK(error == 0, "cudaDeviceGetPCIBusId failed with CUDA error ", error);
  return id;
}

std::string uuid(c10::Device device) {
  DeviceProperties properties{};
  if (!api().getDeviceProperties || api().getDeviceProperties(&properties, device.index()) != 0) {
    return "";
  }
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    text += i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "";
    text += {kDigits[properties.uuid[i] >> 4], kDigits[properties.uuid[i] & 15]};
  }
  return text;
}

DeviceScope::~DeviceScope() {
  if (previous_ == device_) {
    return;
  }
  try {
    // The unchecked call makes no context. But where there is one it asks CUDA, and cannot pass an error on.
    hasContext(previous_) ? runtime().setDevice(previous_) : runtime().uncheckedSetDevice(previous_);
  } catch (const std::exception&) {
    // The error is sticky, so the next call reports it.
  }
}

QueryGuard::QueryGuard(c10::Device device) : device_(device), captureMode_(kCaptureModeRelaxed) {
  api().exchangeCaptureMode(&captureMode_);
}

QueryGuard::~QueryGuard() {
  api().exchangeCaptureMode(&captureMode_);
}

void dedicateThread(c10::Device device) {
  runtime().setDevice(device);
  int captureMode = kCaptureModeRelaxed;
  api().exchangeCaptureMode(&captureMode);
}

// A call that fails is made again through c10, which raises the error as torch does.
void SelectedStream::record(c10::Event& event) const {
  if (!mayBypassTorch(event) || api().eventRecord(event.eventId(), handle) != 0) {
    event.record(stream);
  }
}

void SelectedStream::waitFor(const c10::Event& event) const {
  if (!mayBypassTorch(event) || api().streamWaitEvent(handle, event.eventId(), 0) != 0) {
    event.block(stream);
  }
}

}  // namespace frnccl::cuda
