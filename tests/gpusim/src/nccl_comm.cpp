// NCCL API: the life of a communicator. ncclGetErrorString is left to the real libnccl.
#include <cstring>
#include <random>
#include <tuple>
#include <utility>

#include "device.h"
#include "exchange.h"
#include "group.h"

namespace gpusim {
namespace {

char lastErrorText[1024];
std::atomic<ncclResult_t> injectedError{ncclSuccess};

ncclResult_t checkAlive(const ncclComm* comm, const char* call) {
  if (!comm)
    return reject(ncclInvalidArgument, format("%s: null communicator", call));
  if (!comm->destroyed)
    return ncclSuccess;
  return reject(ncclInvalidArgument, format("%s: use after free of communicator %s", call, comm->name.c_str()));
}

bool isBlocking(const ncclConfig_t* config, bool fallback) {
  if (config && config->blocking != NCCL_CONFIG_UNDEF_INT)
    fallback = config->blocking;
  return envNumber("NCCL_COMM_BLOCKING", fallback);
}

// NCCL accepts a config of any version, as long as NCCL_CONFIG_INITIALIZER or its like has filled it in.
ncclResult_t checkConfig(const ncclConfig_t* config, const char* call) {
  if (!config)
    return ncclSuccess;
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  auto isSet = [](int value) { return value != NCCL_CONFIG_UNDEF_INT; };
  const char* problem = nullptr;
  if (config->magic != defaults.magic) {
    problem = "the config is not initialized";
  } else if (isSet(config->blocking) && config->blocking != 0 && config->blocking != 1) {
    problem = "invalid blocking in the config";
  } else if (isSet(config->cgaClusterSize) && config->cgaClusterSize < 0) {
    problem = "invalid cgaClusterSize in the config";
  } else if ((isSet(config->minCTAs) && config->minCTAs <= 0) || (isSet(config->maxCTAs) && config->maxCTAs <= 0) ||
             (isSet(config->maxCTAs) && config->minCTAs > config->maxCTAs)) {
    problem = "invalid minCTAs or maxCTAs in the config";
  }
  return problem ? reject(ncclInvalidArgument, format("%s: %s", call, problem)) : ncclSuccess;
}

// The fields that the caller has set, as members for logCall.
std::string describe(const ncclConfig_t* config) {
  if (!config)
    return "";
  std::string members;
  for (auto [name, value] : {std::pair{"cga_cluster_size", config->cgaClusterSize},
                             {"min_ctas", config->minCTAs},
                             {"max_ctas", config->maxCTAs},
                             {"split_share", config->splitShare}}) {
    if (value != NCCL_CONFIG_UNDEF_INT)
      members += format(R"(, "%s": %d)", name, value);
  }
  return config->netName ? members + format(R"(, "net_name": "%s")", config->netName) : members;
}

// A unique id is the path that the communicator's message files start with.
ncclComm* newComm(const std::string& path, int size, int rank, int device, bool blocking) {
  auto* comm = new ncclComm;
  comm->name = path.substr(path.rfind('/') + 1);
  comm->size = size;
  comm->rank = rank;
  comm->device = device;
  comm->blocking = blocking;
  comm->mailbox = std::make_unique<Mailbox>(path, rank);
  return comm;
}

ncclResult_t init(const char* call, ncclComm_t* result, int size, const ncclUniqueId& id, int rank,
                  const ncclConfig_t* config) {
  if (rank < 0 || rank >= size)
    return failGroup(reject(ncclInvalidArgument, format("%s: invalid rank", call)));
  if (auto error = checkConfig(config, call))
    return failGroup(error);
  std::string path(id.internal, strnlen(id.internal, sizeof id.internal));
  if (path[0] != '/')
    return failGroup(reject(ncclInvalidArgument, format("%s: invalid unique id", call)));
  ncclComm* comm = *result = newComm(path, size, rank, currentDevice(), isBlocking(config, true));
  logCall(call, comm, format(R"(, "device": %d, "blocking": %d)", comm->device, comm->blocking) + describe(config));
  const char* host = std::getenv("NCCL_HOSTID");  // NCCL knows a device by its bus id and its host's hash.
  return submit(Job{comm, [comm, device = format("%s/%d", host ? host : "", comm->device)] {
                      auto devices = gatherFromAll(*comm, "init", device);
                      if (!devices)
                        return reject(ncclInternalError, "communicator aborted during its creation");
                      if (std::set(devices->begin(), devices->end()).size() == devices->size())
                        return ncclSuccess;
                      return reject(ncclInvalidUsage,
                                    "Duplicate GPU detected: two ranks of a communicator use the same device");
                    }});
}

// Every rank of the parent takes part, even those that get no child.
ncclResult_t split(ncclComm& parent, int number, int color, int key, bool blocking, ncclComm_t* result) {
  auto choices = gatherFromAll(parent, "split", format("%d %d", color, key));
  if (!choices)
    return reject(ncclInternalError, "communicator aborted during ncclCommSplit");
  if (color == NCCL_SPLIT_NOCOLOR)
    return ncclSuccess;
  int size = 0, rank = 0;
  for (int other = 0; other < parent.size; ++other) {
    int otherColor, otherKey;
    std::sscanf((*choices)[other].c_str(), "%d %d", &otherColor, &otherKey);
    if (otherColor != color)
      continue;
    ++size;
    rank += std::tie(otherKey, other) < std::tie(key, parent.rank);
  }
  std::string path = parent.mailbox->pathPrefix() + format(".s%dc%d", number, color);
  *result = newComm(path, size, rank, parent.device, blocking);
  return ncclSuccess;
}

// As in NCCL, waits for the communicator's kernels, even those queued behind other work, and
// for the end of the CUDA graphs that captured it.
ncclResult_t drain(ncclComm* comm) {
  pollUntil([&] { return comm->launchToken.use_count() == 1; });
  return ncclSuccess;
}

// Only the survivors take part, so they meet in the child's mailbox.
ncclResult_t shrink(ncclComm& parent, int number, const std::set<int>& excluded, bool blocking, ncclComm_t* result) {
  std::string path = parent.mailbox->pathPrefix() + format(".k%d", number);
  for (int rank : excluded)
    path += format("x%d", rank);
  int rank = parent.rank - std::distance(excluded.begin(), excluded.lower_bound(parent.rank));
  ncclComm* child = newComm(path, parent.size - excluded.size(), rank, parent.device, blocking);
  if (!gatherFromAll(*child, "init", "", &parent)) {
    return reject(ncclInternalError, "communicator aborted during ncclCommShrink");
  }
  *result = child;
  return ncclSuccess;
}

// Ends the kernels as an abort does, but leaves the communicator alive, still to be destroyed.
void stopKernels(ncclComm& comm) {
  comm.aborted = true;
  if (comm.lastLaunch && !comm.lastLaunch->graph)
    comm.lastLaunch->wait();
  comm.aborted = false;
}

ncclResult_t destroy(ncclComm* comm) {
  return submit(Job{comm,
                    [comm] {
                      pollUntil([&] { return comm->hostJobs == 0; });
                      drain(comm);
                      comm->destroyed = true;
                      return ncclSuccess;
                    },
                    /*alwaysBlocks=*/true});
}

}  // namespace

ncclResult_t reject(ncclResult_t error, const std::string& text) {
  warn(text);
  std::snprintf(lastErrorText, sizeof lastErrorText, "%s", text.c_str());
  return error;
}

ncclResult_t checkReady(ncclComm* comm, const char* call) {
  if (auto error = checkAlive(comm, call))
    return error;
  ncclResult_t state = comm->state;
  if (state != ncclInProgress)
    return state;
  return reject(ncclInvalidArgument, format("%s: the communicator's previous call is still in progress", call));
}

}  // namespace gpusim

using namespace gpusim;

// For tests: from now on ncclCommGetAsyncError reports `error` for every communicator.
GPUSIM_API void gpusimSetAsyncError(ncclResult_t error) {
  injectedError = error;
}

GPUSIM_API ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

GPUSIM_API const char* ncclGetLastError(ncclComm_t) {
  return lastErrorText;
}

GPUSIM_API ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  logCall(__func__);
  std::string path = format("%s/%08x", options().mailboxDir.c_str(), std::random_device()());
  if (options().mailboxDir.empty() || path.size() >= sizeof id->internal) {
    return reject(ncclSystemError, "GPUSIM_MAILBOX is unset or too long: use launch.py");
  }
  *id = {};
  path.copy(id->internal, path.size());
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init(__func__, comm, size, id, rank, nullptr);
}

GPUSIM_API ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                               ncclConfig_t* config) {
  return init(__func__, comm, size, id, rank, config);
}

GPUSIM_API ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids,
                                                 ncclConfig_t* config) {
  return init(__func__, comm, size, ids[0], rank, config);
}

GPUSIM_API ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  logCall(__func__, parent, format(R"(, "color": %d, "key": %d)", color, key) + describe(config));
  if (auto error = checkReady(parent, __func__))
    return failGroup(error);
  if (auto error = checkConfig(config, __func__))
    return failGroup(error);
  *child = nullptr;
  int number = ++parent->children;
  bool blocking = isBlocking(config, config || parent->blocking);
  return submit(Job{parent, [=] { return split(*parent, number, color, key, blocking, child); }});
}

GPUSIM_API ncclResult_t ncclCommShrink(ncclComm_t parent, int* ranks, int count, ncclComm_t* child,
                                       ncclConfig_t* config, int flags) {
  logCall(__func__, parent, format(R"(, "excluded": %d, "flags": %d)", count, flags) + describe(config));
  if (auto error = checkAlive(parent, __func__))
    return failGroup(error);
  if (flags & NCCL_SHRINK_ABORT)
    stopKernels(*parent);
  if (!ranks || count <= 0)
    return failGroup(reject(ncclInvalidArgument, "ncclCommShrink: no rank to exclude"));
  std::set<int> excluded(ranks, ranks + count);
  if (excluded.count(parent->rank)) {
    return failGroup(reject(ncclInvalidArgument, "ncclCommShrink: called by an excluded rank"));
  }
  // NCCL checks neither of these, and would miscount the survivors.
  if (std::ssize(excluded) != count || *excluded.begin() < 0 || *excluded.rbegin() >= parent->size) {
    return failGroup(reject(ncclInvalidArgument, "ncclCommShrink: a rank is repeated or out of range"));
  }
  if (auto error = checkReady(parent, __func__))
    return failGroup(error);
  if (auto error = checkConfig(config, __func__))
    return failGroup(error);
  *child = nullptr;
  int number = ++parent->children;
  bool blocking = isBlocking(config, config || parent->blocking);
  return submit(Job{parent, [=] { return shrink(*parent, number, excluded, blocking, child); }});
}

GPUSIM_API ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  logCall(__func__, comm);
  if (!comm)
    return ncclSuccess;
  if (auto error = checkReady(comm, __func__))
    return failGroup(error);
  if (std::exchange(comm->finalized, true))
    return failGroup(reject(ncclInvalidArgument, "finalized twice"));
  return submit(Job{comm, [comm] { return drain(comm); }});
}

GPUSIM_API ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  logCall(__func__, comm);
  if (!comm)
    return ncclSuccess;
  if (auto error = checkReady(comm, __func__))
    return failGroup(error);
  return destroy(comm);
}

GPUSIM_API ncclResult_t ncclCommAbort(ncclComm_t comm) {
  logCall(__func__, comm);
  if (!comm)
    return ncclSuccess;
  if (auto error = checkAlive(comm, __func__))
    return failGroup(error);
  comm->aborted = true;
  return destroy(comm);
}

GPUSIM_API ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (auto error = checkAlive(comm, __func__))
    return error;
  *state = comm->state;
  if (*state == ncclSuccess)
    *state = injectedError;
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  if (auto error = checkReady(comm, __func__))
    return error;
  *size = comm->size;
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  if (auto error = checkReady(comm, __func__))
    return error;
  *rank = comm->rank;
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  if (auto error = checkReady(comm, __func__))
    return error;
  *device = comm->device;
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buffer, size_t, void** handle) {
  logCall(__func__, comm);
  *handle = buffer;
  return checkReady(comm, __func__);
}

GPUSIM_API ncclResult_t ncclCommDeregister(const ncclComm_t comm, void*) {
  logCall(__func__, comm);
  return checkAlive(comm, __func__);
}

GPUSIM_API ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return cudaMalloc(pointer, size) ? ncclUnhandledCudaError : ncclSuccess;
}

GPUSIM_API ncclResult_t ncclMemFree(void* pointer) {
  return cudaFree(pointer) ? ncclUnhandledCudaError : ncclSuccess;
}
