#include "transport/nccl/nccl_transport.h"

#include "base/text.h"

namespace frnccl {
namespace {

// Within a host a pair takes 12 MiB of each GPU for each channel, and from NCCL 2.29 one of NVSwitch's 128 multicast
// slots. docs/settings.md has the sums.
constexpr int kMostEagerPairs = 8;
constexpr int kEagerPairChannels = 8;

CommunicatorOptions withSettings(CommunicatorOptions options, const NcclSettings& settings) {
  options.highPriority |= settings.highPriority;
  if (options.config.blocking == nccl::kUndefined) {
    options.config.blocking = !settings.nonblocking;
  }
  return options;
}

CommunicatorOptions withFewChannels(CommunicatorOptions options) {
  if (options.config.minCTAs == nccl::kUndefined && options.config.maxCTAs == nccl::kUndefined) {
    options.config.minCTAs = 1;
    options.config.maxCTAs = kEagerPairChannels;
  }
  return options;
}

}  // namespace

NcclTransport::NcclTransport(TransportContext context, NcclSettings settings, CommunicatorOptions options,
                             bool pairRoutes)
    : context_{context,         settings,          withSettings(std::move(options), settings),
               settings.timing, settings.nanCheck, std::make_shared<Teardown>(context)},
      pairRoutes_(pairRoutes) {}

NcclRoute& NcclTransport::route(const Batch& batch) {
  const Operation& first = batch.operations[0];
  int peer = static_cast<int>(first.peer);
  bool isLoneTransfer = !batch.coalesced && isTransfer(first.kind);
  return isLoneTransfer && getsPair(peer) ? find(first.device, peer) : groupRoute(first.device);
}

NcclRoute& NcclTransport::groupRoute(c10::Device device) {
  NcclRoute* route = lastGroupRoute_.load(std::memory_order_acquire);
  if (!route || route->communicator->device != device) {
    lastGroupRoute_ = route = &find(device, -1);
  }
  return *route;
}

bool NcclTransport::getsPair(int peer) {
  if (!pairRoutes_ || !isEager_ || context_.group->size() <= kMostEagerPairs + 1) {
    return pairRoutes_;
  }
  std::unique_lock lock(mutex_);
  if (auto known = getsPair_.find(peer); known != getsPair_.end()) {
    return known->second;
  }
  lock.unlock();
  bool granted = claimPair(peer);
  lock.lock();
  return getsPair_[peer] = granted;
}

// Whichever end comes first takes a place from the allowance of both, and the other end follows its decision.
bool NcclTransport::claimPair(int peer) {
  c10d::Store& store = *context_.store;
  std::string key = concat("nccl/", pairName(peer), "/route");
  if (!store.check({key})) {
    auto take = [&](int places) {
      int64_t own = store.add(concat("nccl/pairs/", context_.group->rank), places);
      return std::max(own, store.add(concat("nccl/pairs/", peer), places));
    };
    std::string proposal = concat(take(1) <= kMostEagerPairs ? "pair " : "group ", context_.group->rank);
    if (store.compareSet(key, std::string(), proposal) != proposal || proposal.starts_with("group")) {
      take(-1);
    }
  }
  return store.get_to_str(key).starts_with("pair");
}

std::string NcclTransport::pairName(int peer) const {
  return concat(std::min(context_.group->rank, peer), "-", std::max(context_.group->rank, peer));
}

std::optional<c10::Device> NcclTransport::connectedDevice() const {
  NcclRoute* route = lastGroupRoute_;
  return route && route->isConnected() ? std::optional(route->communicator->device) : std::nullopt;
}

// The group's come first. Rising peers are then the order of the pairs themselves, by lower and then by higher rank.
std::vector<std::shared_ptr<Communicator>> NcclTransport::communicators() {
  std::vector<std::shared_ptr<Communicator>> created;
  std::lock_guard lock(mutex_);
  for (const auto& [peer, route] : routes_) {
    if (route->isConnected()) {
      created.push_back(route->communicator);
    }
  }
  return created;
}

void NcclTransport::noteRenamed() const {
  if (const NcclRoute* route = lastGroupRoute_) {
    route->publishCommunicator();
  }
}

nccl::Comm NcclTransport::groupHandle() const {
  NcclRoute* route = lastGroupRoute_;
  return route ? route->communicator->handle() : nullptr;
}

NcclRoute& NcclTransport::find(c10::Device device, int peer) {
  std::lock_guard lock(mutex_);
  auto [route, end] = routes_.equal_range(peer);
  // Ranks know nothing of each other's devices, so they agree on a communicator by counting.
  int earlier = 0;
  for (; route != end; ++route, ++earlier) {
    if (route->second->communicator->device == device) {
      return *route->second;
    }
  }
  std::string storeKey = concat("nccl/", peer < 0 ? "group" : pairName(peer), "/", earlier);
  CommunicatorOptions options = peer >= 0 && isEager_ ? withFewChannels(context_.options) : context_.options;
  auto made = std::make_unique<NcclRoute>(context_, device, peer, std::move(storeKey), std::move(options));
  return *routes_.emplace(peer, std::move(made))->second;
}

void NcclTransport::split(c10::Device device, NcclTransport* child, int color, int key, PendingBatch& pending) {
  NcclRoute* childRoute = child ? &child->groupRoute(device) : nullptr;
  find(device, -1)
      .communicator->split(child ? childRoute->communicator : nullptr, child ? color : nccl::kSplitNoColor, key,
                           pending);
  if (child) {
    childRoute->noteConnected();
  }
}

}  // namespace frnccl
