// CUDA API: allocation and copies. Device memory is ordinary host memory.
#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "cuda/device.h"
#include "cuda/stream.h"

using namespace gpusim;

namespace {

struct Allocation {
  size_t size;
  cudaMemoryType type;
  int device;
};

class AllocationTable {
 public:
  void add(const void* base, size_t size, cudaMemoryType type) {
    std::lock_guard lock(mutex_);
    byBase_[static_cast<const char*>(base)] = {size, type, currentDevice()};
  }

  std::optional<Allocation> remove(const void* base) {
    std::lock_guard lock(mutex_);
    auto entry = byBase_.extract(static_cast<const char*>(base));
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  Allocation find(const void* pointer) {
    auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex_);
    auto entry = byBase_.upper_bound(address);
    if (entry != byBase_.begin() && (--entry, address < entry->first + entry->second.size)) {
      return entry->second;
    }
    return {0, cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
  }

 private:
  std::mutex mutex_;
  std::map<const char*, Allocation> byBase_;
};

AllocationTable& allocations() {
  static auto* table = new AllocationTable;
  return *table;
}

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  *pointer = nullptr;
  if (size == 0)
    return cudaSuccess;
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED)
    return fail(cudaErrorMemoryAllocation);
  allocations().add(*pointer = base, size, type);
  return cudaSuccess;
}

bool isPageable(const void* pointer) {
  return allocations().find(pointer).type == cudaMemoryTypeUnregistered;
}

}  // namespace

GPUSIM_API cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (auto error = enter(__func__))
    return error;
  return allocate(pointer, size, cudaMemoryTypeDevice);
}

GPUSIM_API cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  if (auto error = pendingError(__func__))
    return error;
  return allocate(pointer, size, cudaMemoryTypeHost);
}

GPUSIM_API cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

// Like the real one, waits for the whole device, and so hangs behind a hung collective.
GPUSIM_API cudaError_t cudaFree(void* pointer) {
  if (auto error = forkError())
    return error;
  if (!pointer)
    return cudaSuccess;
  auto allocation = allocations().remove(pointer);
  if (!allocation)
    return fail(cudaErrorInvalidValue);
  Stream::synchronizeDevice(allocation->device);
  munmap(pointer, allocation->size);
  return pendingError(__func__);
}

GPUSIM_API cudaError_t cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}

GPUSIM_API cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  allocations().add(pointer, size, cudaMemoryTypeHost);
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaHostUnregister(void* pointer) {
  return allocations().remove(pointer) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

GPUSIM_API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Allocation allocation = allocations().find(pointer);
  void* address = const_cast<void*>(pointer);
  *attributes = {};
  attributes->type = allocation.type;
  attributes->device = allocation.device;
  if (allocation.type != cudaMemoryTypeUnregistered)
    attributes->devicePointer = address;
  if (allocation.type != cudaMemoryTypeDevice)
    attributes->hostPointer = address;
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  if (auto error = enter(__func__))
    return error;
  cudaDeviceProp prop;
  cudaGetDeviceProperties(&prop, currentDevice());
  *available = *total = prop.totalGlobalMem;
  return cudaSuccess;
}

// As in CUDA, a pageable source is read, and a pageable target written, before the call returns.
GPUSIM_API cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                                       cudaStream_t stream) {
  if (auto error = pendingError(__func__))
    return error;
  if (size == 0)
    return cudaSuccess;
  if (isPageable(source)) {
    std::string staged(static_cast<const char*>(source), size);
    Stream::from(stream).enqueue([=, staged = std::move(staged)] { staged.copy((char*)target, size); });
  } else {
    Stream::from(stream).enqueue([=] { std::memmove(target, source, size); });
  }
  return isPageable(target) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

GPUSIM_API cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size,
                                           cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

GPUSIM_API cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(target, source, size, kind, nullptr))
    return error;
  return cudaStreamSynchronize(nullptr);
}

GPUSIM_API cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  if (auto error = pendingError(__func__))
    return error;
  Stream::from(stream).enqueue([=] { std::memset(target, value, size); });
  return cudaSuccess;
}

GPUSIM_API cudaError_t cudaMemset(void* target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}
