// What c10's device-neutral classes do not offer.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

namespace frnccl::cuda {

const c10::impl::DeviceGuardImplInterface& runtime();

// Throws unless the CUDA runtime that torch uses has the functions that we call ourselves.
void requireRuntime();

bool isCapturing(void* stream);
// The same for all streams of one capture, and never reused in a process. 0 if the stream is not capturing.
uint64_t captureId(void* stream);

// A stream that nothing else uses. torch's pool has 32, and two communicators that shared one would wait for each
// other's peers. Streams are reused and never destroyed, since the allocator may remember them.
c10::Stream takeStream(c10::Device device, bool highPriority);
void returnStream(c10::Stream stream, bool highPriority);

// These four make no context. The count is 0 in a torch without CUDA.
int deviceCount();
bool hasContext(c10::Device device);
std::string busId(c10::Device device);
// As nvidia-smi prints it.
std::string uuid(c10::Device device);

// Selects a device. Unlike c10::DeviceGuard it makes one call if that is the thread's device already, and it does not
// end the process if the device fails meanwhile, as that does up to torch 2.13.
class DeviceScope {
 public:
  explicit DeviceScope(c10::Device device) : device_(device), previous_(runtime().exchangeDevice(device)) {}
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  c10::Device device_;
  c10::Device previous_;
};

// Selects a device, and lets this thread query events while another captures a graph.
class QueryGuard {
 public:
  explicit QueryGuard(c10::Device device);
  ~QueryGuard();

 private:
  DeviceScope device_;
  int captureMode_;
};

// As a QueryGuard that lasts until the thread ends, for a thread that may be abandoned inside NCCL. That can come back
// while the process exits, when the parts of torch that would restore its device are gone.
void dedicateThread(c10::Device device);

// A stream of the selected device, for the path of every operation. c10::Event would select the device again for each
// call, and look up the stream's handle.
class SelectedStream {
 public:
  explicit SelectedStream(c10::Stream stream) : stream(stream), handle(stream.native_handle()) {}

  void record(c10::Event& event) const;
  void waitFor(const c10::Event& event) const;

  const c10::Stream stream;
  void* const handle;
};

}  // namespace frnccl::cuda
