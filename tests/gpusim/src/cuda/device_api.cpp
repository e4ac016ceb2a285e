// CUDA API: devices, errors, and the little of the driver API that PyTorch needs.
// cudaGetErrorString and cudaGetErrorName are left to the real libcudart.
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "controls.h"
#include "cuda/device.h"

namespace gpusim {
namespace {

thread_local int threadDevice = 0;
thread_local cudaError_t threadError = cudaSuccess;
std::atomic<uint64_t> devicesWithContext{0};
bool forkedWithContext = false;
[[maybe_unused]] const int kNoteFork = pthread_atfork(nullptr, nullptr, [] { forkedWithContext = devicesWithContext; });

bool isDevice(int device) {
  return device >= 0 && device < options().devices;
}

}  // namespace

int currentDevice() {
  return threadDevice;
}

cudaError_t forkError() {
  return forkedWithContext ? fail(cudaErrorInitializationError) : cudaSuccess;
}

cudaError_t pendingError(const char* call) {
  if (auto error = forkError())
    return error;
  if (int sticky = controls.stickyError)
    return fail(static_cast<cudaError_t>(sticky));
  auto planted = takePlantedFailure(call);
  return planted ? fail(static_cast<cudaError_t>(planted->code)) : cudaSuccess;
}

cudaError_t enter(const char* call) {
  if (!(devicesWithContext >> threadDevice & 1))
    devicesWithContext |= uint64_t{1} << threadDevice;
  return pendingError(call);
}

cudaError_t fail(cudaError_t error) {
  return threadError = error;
}

}  // namespace gpusim

using namespace gpusim;

GPUSIM_API cudaError_t cudaGetLastError() {
  pendingError(__func__);
  return std::exchange(threadError, cudaSuccess);
}

GPUSIM_API cudaError_t cudaPeekAtLastError() {
  pendingError(__func__);
  return threadError;
}

GPUSIM_API cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaGetDeviceCount(int* count) {
  *count = options().devices;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaGetDevice(int* device) {
  *device = threadDevice;
  return pendingError(__func__);
}

GPUSIM_API cudaError_t cudaSetDevice(int device) {
  if (!isDevice(device))
    return fail(cudaErrorInvalidDevice);
  threadDevice = device;
  return enter(__func__);
}

GPUSIM_API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!isDevice(device))
    return fail(cudaErrorInvalidDevice);
  *prop = {};
  std::strcpy(prop->name, "gpusim");
  prop->uuid.bytes[0] = prop->pciBusID = device + 1;
  prop->major = options().computeCapability / 10;
  prop->minor = options().computeCapability % 10;
  prop->totalGlobalMem = size_t{16} << 30;
  prop->multiProcessorCount = 4;
  prop->warpSize = 32;
  prop->unifiedAddressing = 1;
  prop->regsPerBlock = prop->regsPerMultiprocessor = 1 << 16;
  prop->sharedMemPerBlock = prop->sharedMemPerBlockOptin = 48 << 10;
  prop->sharedMemPerMultiprocessor = 96 << 10;
  prop->maxThreadsPerBlock = 1024;
  prop->maxThreadsPerMultiProcessor = 2048;
  prop->maxBlocksPerMultiProcessor = 32;
  std::fill_n(prop->maxThreadsDim, 3, 1024);
  std::fill_n(prop->maxGridSize, 3, 65535);
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp prop;
  if (auto error = cudaGetDeviceProperties(&prop, device))
    return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = prop.major;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = prop.minor;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = prop.multiProcessorCount;
      break;
    case cudaDevAttrWarpSize:
      *value = prop.warpSize;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = prop.maxThreadsPerBlock;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = prop.maxGridSize[0];
      break;
    case cudaDevAttrClockRate:
      *value = 1'000'000;
      break;  // kHz
    default:
      *value = 0;
  }
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  std::snprintf(id, length, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                                        unsigned long long, cudaDriverEntryPointQueryResult* status) {
  // PyTorch looks up dozens of functions at once and insists on all of them.
  auto unsupported = +[] { return CUDA_ERROR_NOT_SUPPORTED; };
  *function = dlsym(RTLD_DEFAULT, symbol);
  if (!*function)
    *function = reinterpret_cast<void*>(unsupported);
  if (status)
    *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

GPUSIM_API CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = devicesWithContext >> device & 1;
  return CUDA_SUCCESS;
}

// Only whether the GPU can multicast, which torch asks before it offers NCCL's allocator. Those with NVSwitch can.
GPUSIM_API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)
    return CUDA_ERROR_NOT_SUPPORTED;
  *value = options().computeCapability >= 90;
  return CUDA_SUCCESS;
}

GPUSIM_API CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(intptr_t{threadDevice + 1});
  return CUDA_SUCCESS;
}

GPUSIM_API CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "gpusim does not simulate this driver call";
  return CUDA_SUCCESS;
}
