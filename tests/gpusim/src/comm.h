// A NCCL communicator, and the operations on it.
#pragma once

#include <nccl.h>

#include <set>

#include "mailbox.h"
#include "stream.h"

// Never freed, so that use after ncclCommDestroy or ncclCommAbort can be reported.
struct ncclComm {
  std::string name;  // The same on every rank. A child's name extends its parent's.
  int rank = -1;
  int size = 0;
  int device = 0;
  bool blocking = true;
  std::unique_ptr<gpusim::Mailbox> mailbox;

  std::atomic<ncclResult_t> state{ncclSuccess};  // What ncclCommGetAsyncError reports.
  std::atomic<int> hostJobs{0};                  // Threads now working for it in ncclGroupEnd.
  std::atomic<bool> aborted{false};
  std::atomic<bool> destroyed{false};
  bool finalized = false;
  int children = 0;  // Splits and shrinks so far.

  std::set<std::string> connections;
  std::shared_ptr<gpusim::Marker> lastLaunch;
  std::shared_ptr<int> launchToken = std::make_shared<int>();  // Held by each queued or captured launch.
  std::vector<double> preMulScalars;
};

namespace gpusim {

enum class Kind { AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AlltoAll, Gather, Scatter, Send, Recv };

struct Op {
  const char* call;
  Kind kind;
  ncclComm* comm;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int peer = -1;  // Or root.
  double preMulScalar = 1;
  Stream* stream = nullptr;

  bool isP2P() const { return kind == Kind::Send || kind == Kind::Recv; }
};

// Checks that `comm` can take a new call.
ncclResult_t checkReady(ncclComm* comm, const char* call);

// Prints `text`, keeps it for ncclGetLastError, and returns `error`.
ncclResult_t reject(ncclResult_t error, const std::string& text);

// Writes one line to the GPUSIM_LOG file. `extra` is more JSON members, each after a comma.
void logCall(const char* call, const ncclComm* comm = nullptr, const std::string& extra = "");

}  // namespace gpusim
