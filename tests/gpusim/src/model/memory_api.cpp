// NCCL API: its allocator, registered buffers and windows, and suspending a communicator.
#include <list>

#include "kernels/exchange.h"
#include "model/errors.h"
#include "model/group.h"

namespace gpusim {
namespace {

// What every communicator of the model claims to hold.
constexpr uint64_t kSuspendableBytes = 96 << 20;
constexpr uint64_t kPersistentBytes = 4 << 20;

// A registration's handle is its address in this list.
struct Registration {
  const ncclComm* comm;
  const void* buffer;
  bool isWindow;
};

std::mutex& registrationsMutex = *new std::mutex;
std::list<Registration>& registrations = *new std::list<Registration>;

template <class Predicate>
bool isRegistered(Predicate matches) {
  std::lock_guard lock(registrationsMutex);
  return std::ranges::any_of(registrations, [&](const Registration& r) { return !r.comm->destroyed && matches(r); });
}

void* add(Registration registration) {
  std::lock_guard lock(registrationsMutex);
  return &registrations.emplace_back(registration);
}

ncclResult_t remove(const ncclComm* comm, const void* handle, bool isWindow, const char* call) {
  logCall(call, comm);
  if (auto error = checkAlive(comm, call))
    return error;
  std::lock_guard lock(registrationsMutex);
  auto matches = [&](const Registration& r) { return &r == handle && r.comm == comm && r.isWindow == isWindow; };
  if (handle && registrations.remove_if(matches) == 0)
    return reject(ncclInvalidUsage, format("%s: not a handle of this communicator", call));
  return ncclSuccess;
}

std::string describeBuffer(const void* buffer, size_t size) {
  return format(R"(, "buffer": %zu, "bytes": %zu)", reinterpret_cast<size_t>(buffer), size);
}

// Runs `then` once every rank has made the same call.
ncclResult_t meet(ncclComm* comm, const char* channel, std::function<void()> then) {
  return submit(Job{comm, [=] {
                      if (!gatherFromAll(*comm, channel, ""))
                        return interrupted(*comm);
                      then();
                      return ncclSuccess;
                    }});
}

[[maybe_unused]] ncclResult_t setSuspended(ncclComm* comm, bool suspended, const char* call) {
  logCall(call, comm);
  if (auto error = checkReady(comm, call))
    return failGroup(error);
  if (comm->suspended == suspended)
    return failGroup(reject(ncclInvalidUsage, format("%s: it is %s", call, suspended ? "suspended" : "not suspended")));
  return meet(comm, call, [=] {
    Stream::synchronizeDevice(comm->device);
    comm->suspended = suspended;
  });
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

GPUSIM_API ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  cudaError_t error = cudaMalloc(pointer, size);
  logCall(__func__, nullptr, describeBuffer(error ? nullptr : *pointer, size));
  return error ? ncclUnhandledCudaError : ncclSuccess;
}

GPUSIM_API ncclResult_t ncclMemFree(void* pointer) {
  logCall(__func__, nullptr, describeBuffer(pointer, 0));
  if (isRegistered([&](const Registration& r) { return r.buffer == pointer; }))
    return reject(ncclInvalidUsage, "ncclMemFree: the buffer is still registered");
  return cudaFree(pointer) ? ncclUnhandledCudaError : ncclSuccess;
}

// NCCL counts the registrations of a buffer, so there may be several.
GPUSIM_API ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buffer, size_t size, void** handle) {
  logCall(__func__, comm, describeBuffer(buffer, size));
  if (auto error = checkReady(comm, __func__))
    return error;
  if (auto error = checkFaults(__func__))
    return error;
  *handle = add({comm, buffer, false});
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle) {
  return remove(comm, handle, false, __func__);
}

GPUSIM_API ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window,
                                               int flags) {
  logCall(__func__, comm, describeBuffer(buffer, size) + format(R"(, "flags": %d)", flags));
  if (auto error = checkReady(comm, __func__))
    return failGroup(error);
  if (isRegistered([&](const Registration& r) { return r.comm == comm && r.buffer == buffer && r.isWindow; }))
    return failGroup(reject(ncclInvalidUsage, "ncclCommWindowRegister: the buffer has a window already"));
  *window = nullptr;
  return meet(comm, "window", [=] { *window = static_cast<ncclWindow_t>(add({comm, buffer, true})); });
}

GPUSIM_API ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return remove(comm, window, true, __func__);
}

#ifdef NCCL_SUSPEND_MEM

GPUSIM_API ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  return flags & NCCL_SUSPEND_MEM ? setSuspended(comm, true, __func__) : checkReady(comm, __func__);
}

GPUSIM_API ncclResult_t ncclCommResume(ncclComm_t comm) {
  return setSuspended(comm, false, __func__);
}

GPUSIM_API ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  if (auto error = checkReady(comm, __func__))
    return error;
  const uint64_t values[] = {kSuspendableBytes, comm->suspended, kPersistentBytes,
                             kSuspendableBytes + kPersistentBytes};
  if (!value || stat >= std::size(values))
    return reject(ncclInvalidArgument, "ncclCommMemStats: no such statistic");
  *value = values[stat];
  return ncclSuccess;
}

#endif
