#pragma once

#include "backend/abort_hooks.h"
#include "backend/barrier_vote.h"
#include "backend/session.h"
#include "transport/gloo/gloo_transport.h"
#include "transport/nccl/nccl_transport.h"

namespace frnccl {

struct GroupSpec {
  uint64_t uid = 0;
  uint64_t parent = 0;
  std::vector<int> ranks;  // Global.
  int rank = 0;
  Milliseconds timeout{0};
  std::string name;
  std::string desc;
  bool servesCpu = true;
  CommunicatorOptions options;
  NcclSettings settings;
};

// A process group, free of c10d's many signatures: every operation takes the one path of submit().
class Group {
 public:
  // In a job with no GPU it blocks, to connect Gloo.
  Group(std::shared_ptr<Session> session, GroupSpec spec);
  ~Group();

  // Throws ValueError or TypeError.
  void check(Operation& op, bool batched) const;
  // The operations are checked, and on one device.
  c10::intrusive_ptr<Work> submit(std::span<Operation> operations, bool coalesced, bool needsWork);

  // Where a barrier meets, if that needs no vote. `named` is a GPU that the caller asked for.
  std::optional<c10::Device> barrierDevice(std::optional<c10::Device> named) const;
  // For a barrier that does need one. Its record and its deadline cover the vote.
  c10::intrusive_ptr<Work> voteAndSubmit(Operation& barrier, std::optional<c10::Device> named, bool needsWork);

  // Makes the group's communicator if a vote says so, as a barrier would. Only the first call does anything.
  void connectIfCudaIsUsed();
  void connectEagerly(c10::Device device);
  // Every rank calls it. `members` are ranks of this group; the result is null if ours is not one of them.
  std::unique_ptr<Group> split(const std::vector<int>& members, GroupSpec spec);
  // Only the ranks that remain call it, and this group's communicators may be stuck or aborted.
  std::unique_ptr<Group> shrink(const std::vector<int>& members, GroupSpec spec, bool abortFirst);

  // With `asWindow` every rank calls it, and the result says whether NCCL made one.
  bool registerMemory(const Segment& segment, bool asWindow);
  void deregisterMemory(void* address);
  // Frees what it can of the communicators' device memory, or takes it back. Every rank calls it.
  void setSuspended(bool suspended);
  // Under stock's keys. The sizes are sums over the group's communicators.
  std::unordered_map<std::string, uint64_t> memoryStats();
  // For a library that calls NCCL itself. Null if there is none yet.
  nccl::Comm lendCommunicator();
  AbortHooks& abortHooks() const { return *abortHooks_; }

  void drain();
  // Waits for pending operations. It throws if one failed and the program has not been told.
  void destroy();
  // The group refuses operations from now on. The future is ready once NCCL has let go, or has had its time.
  std::future<void> startAbort();

  void setTimeout(Milliseconds timeout);
  Milliseconds timeout() const { return timeout_->load(std::memory_order_relaxed); }
  uint64_t collectivesIssued();
  uint64_t communicatorSplits() const { return eagerDevice_ ? splits_ : 0; }

  const GroupSpec& spec() const { return spec_; }
  const std::shared_ptr<Session>& session() const { return session_; }
  WatchedGroup& watched() const { return *watched_; }
  NcclTransport& nccl() { return nccl_; }

 private:
  TransportContext makeContext() const;
  std::unique_ptr<Group> makeChild(const std::vector<int>& members, GroupSpec spec, uint64_t salt);

  PendingRef newPending(c10::Device device, Milliseconds timeout);
  PendingRef openSetup(Kind kind, c10::Device device);
  void runSetup(Kind kind, c10::Device device, const std::function<void(PendingBatch&)>& body);
  void connect(Route& route, PendingBatch& pending);
  void connectForLaunch(Route& route, Batch& batch);
  void runTogether(Kind kind, Route* route, c10::Device device, const std::function<void()>& call);
  Route& routeOf(const Batch& batch);
  void open(Batch& batch, RouteKind route, bool connecting);
  c10::intrusive_ptr<Work> launch(Route& route, Batch& batch, std::unique_lock<std::mutex> lock);
  // Gives an outcome to a batch whose launch has thrown the exception now being handled, and throws to the caller.
  [[noreturn]] void settleAndThrow(PendingBatch& pending, const std::exception& error);
  void noteConnection(DeviceType device, Connection state);
  void setState(GroupState state);
  void refuseIfClosed();
  // Returns the message of a failure that the program has not been told of.
  std::optional<std::string> tearDown();

  const std::shared_ptr<Session> session_;
  Runtime& runtime_;
  const GroupSpec spec_;
  const std::shared_ptr<WatchedGroup> watched_;
  const std::shared_ptr<std::atomic<Milliseconds>> timeout_;
  NcclTransport nccl_;
  BarrierVote vote_;
  std::optional<GlooTransport> gloo_;
  const std::shared_ptr<AbortHooks> abortHooks_ = std::make_shared<AbortHooks>();
  std::atomic<bool> suspended_{false};
  std::atomic<bool> ended_{false};
  std::atomic<bool> hasOfferedToConnect_{false};

  // Changed only by calls that torch makes from one thread, while it creates or replaces groups.
  std::optional<c10::Device> eagerDevice_;
  uint64_t splits_ = 0;
  bool lostRanks_ = false;
};

}  // namespace frnccl
