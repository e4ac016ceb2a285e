#pragma once

#include <map>

#include "transport/nccl/nccl_route.h"

namespace frnccl {

// One group's NCCL communicators. A route lives as long as the transport.
class NcclTransport {
 public:
  NcclTransport(TransportContext context, NcclSettings settings, CommunicatorOptions options, bool pairRoutes);

  NcclRoute& route(const Batch& batch);
  NcclRoute& groupRoute(c10::Device device);

  // The group has its communicator from the start, and stock would make no other. So pairs are kept few and small.
  void noteEager() { isEager_ = true; }
  // Every rank of this group calls it. Those that join a child pass its transport and their place in it.
  void split(c10::Device device, NcclTransport* child, int color, int key, PendingBatch& pending);
  Teardown& teardown() const { return *context_.teardown; }
  Registrations& registrations() const { return context_.registrations; }
  // Those that have been created, in an order in which all ranks can make a collective call on each.
  std::vector<std::shared_ptr<Communicator>> communicators();
  // torch has given the group a name, or another.
  void noteRenamed() const;

  // Where the group's own communicator was last used, if that has been created.
  std::optional<c10::Device> connectedDevice() const;
  // The group's communicator on that device, for libraries that call NCCL themselves, or null.
  nccl::Comm groupHandle() const;
  void setNanCheck(bool enabled) { context_.nanCheck = enabled; }
  void enableTiming() { context_.timing = true; }
  bool isTiming() const { return context_.timing; }

 private:
  NcclRoute& find(c10::Device device, int peer);
  bool getsPair(int peer);
  bool claimPair(int peer);
  std::string pairName(int peer) const;

  NcclContext context_;
  const bool pairRoutes_;
  std::atomic<bool> isEager_{false};
  std::atomic<NcclRoute*> lastGroupRoute_{nullptr};
  std::mutex mutex_;                                       // For the two maps alone.
  std::multimap<int, std::unique_ptr<NcclRoute>> routes_;  // By peer, and then one for each device.
  std::map<int, bool> getsPair_;                           // By peer.
};

}  // namespace frnccl
