#include "backend/group.h"

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/interpreter.h"
#include "base/text.h"
#include "base/thread.h"

namespace frnccl {
namespace {

constexpr Milliseconds kStoreTimeout = 3s;

std::function<std::unique_ptr<StoreClient>()> dialerOf(c10d::Store& prefixed, bool encrypted) {
  auto* tcp =
      dynamic_cast<c10d::TCPStore*>(static_cast<c10d::PrefixStore&>(prefixed).getUnderlyingNonPrefixStore().get());
  if (!tcp || encrypted) {
    return [] { return nullptr; };
  }
  return [host = tcp->getHost(), port = tcp->getPort()] { return connectToTcpStore(host, port, kStoreTimeout); };
}

}  // namespace

Group::Group(std::shared_ptr<Session> session, GroupSpec spec)
    : session_(std::move(session)),
      runtime_(session_->runtime),
      spec_(std::move(spec)),
      watched_(std::make_shared<WatchedGroup>(spec_.uid, spec_.ranks, spec_.rank, session_->recorder,
                                              spec_.settings.errorHandling)),
      timeout_(std::make_shared<std::atomic<Milliseconds>>(spec_.timeout)),
      nccl_(makeContext(), spec_.settings, spec_.options, session_->config.pairRoutes),
      vote_(makeContext(), spec_.servesCpu) {
  session_->recorder->addGroup(
      {.uid = spec_.uid, .parent = spec_.parent, .timeoutMs = spec_.timeout.count(), .rank = spec_.rank}, spec_.ranks);
  watched_->setName(spec_.name, spec_.desc);
  watched_->beforeAbort = [&runtime = runtime_, weak = std::weak_ptr(abortHooks_)] {
    if (std::shared_ptr<AbortHooks> hooks = runtime.isInterpreterExiting() ? nullptr : weak.lock()) {
      hooks->run();
    }
  };
  session_->noteTimeout(*watched_, spec_.timeout);
  bool onDemand = session_->config.hasCuda;
  if (spec_.servesCpu) {
    gloo_.emplace(makeContext(), session_->glooFactory, onDemand);
  }
  runtime_.noteGroupOpened(*watched_);
  if (spec_.servesCpu && !onDemand) {
    try {
      runSetup(Kind::Connect, c10::kCPU, [&](PendingBatch& pending) { connect(gloo_->groupRoute(), pending); });
    } catch (const std::exception&) {
      interpreter().withoutGil([&] { startAbort().wait(); });
      throw;
    }
  }
}

// At exit, what is pending or undelivered is waited for once the exit status is known.
Group::~Group() {
  if (!runtime_.isInterpreterExiting() && !ended_.exchange(true)) {
    interpreter().withoutGil([&] { tearDown(); });
  }
}

TransportContext Group::makeContext() const {
  c10::intrusive_ptr<c10d::Store> store = session_->storeOf(spec_.uid);
  return {.runtime = runtime_,
          .group = watched_,
          .store = store,
          .dialStore = dialerOf(*store, session_->config.storeIsEncrypted),
          .timeout = timeout_,
          .hashEvery = session_->recorder->isOn() ? session_->config.recorder.hashEvery : 0};
}

void Group::setTimeout(Milliseconds timeout) {
  *timeout_ = timeout;
  session_->recorder->changeGroup(spec_.uid, [&](GroupSlot& slot) { slot.timeoutMs = timeout.count(); });
  session_->noteTimeout(*watched_, timeout);
  if (gloo_) {
    gloo_->setTimeout(timeout);
  }
}

uint64_t Group::collectivesIssued() {
  return runtime_.table.collectivesIssued(*watched_, DeviceType::Cpu) +
         runtime_.table.collectivesIssued(*watched_, DeviceType::Cuda);
}

void Group::noteConnection(DeviceType device, Connection state) {
  session_->recorder->changeGroup(spec_.uid,
                                  [&](GroupSlot& slot) { slot.connection[static_cast<size_t>(device)] = state; });
}

void Group::setState(GroupState state) {
  session_->recorder->changeGroup(spec_.uid,
                                  [&](GroupSlot& slot) { slot.state = hasEnded(slot.state) ? slot.state : state; });
}

PendingRef Group::openSetup(Kind kind, c10::Device device) {
  PendingRef pending = newPending(device, 0ms);
  pending->stack = session_->recorder->isOn() ? interpreter().captureStack() : nullptr;
  Entry& entry = pending->entries.emplace_back();
  entry.stack = pending->stack.get();
  entry.record.group = spec_.uid;
  entry.record.kind = kind;
  entry.record.device = pending->device;
  entry.record.phase = kind == Kind::Destroy ? Phase::Started : Phase::Connecting;
  entry.record.flags = kAwaited;
  if (!runtime_.table.open(*pending, {})) {
    refuseIfClosed();
  }
  return pending;
}

void Group::runSetup(Kind kind, c10::Device device, const std::function<void(PendingBatch&)>& body) {
  refuseIfClosed();
  PendingRef pending = openSetup(kind, device);
  try {
    interpreter().withoutGil([&] { body(*pending); });
    runtime_.table.finish(*pending, Outcome::Completed);
  } catch (const std::exception& error) {
    settleAndThrow(*pending, error);
  }
  if (pending->hasFailed()) {
    std::rethrow_exception(errorOf(runtime_, *pending));
  }
}

void Group::connectIfCudaIsUsed() {
  if (hasOfferedToConnect_.exchange(true) || barrierDevice(std::nullopt)) {
    return;
  }
  BarrierVote::Ballot ballot(spec_.ranks[spec_.rank], std::nullopt);
  runSetup(Kind::Connect, ballot.preferred(spec_.servesCpu), [&](PendingBatch& pending) {
    c10::Device device = withPeers([&] { return vote_.decide(ballot, /*async=*/false, pending); });
    if (device.is_cuda()) {
      Route& route = nccl_.groupRoute(device);
      std::lock_guard lock(route.mutex);
      if (!route.isConnected()) {
        connect(route, pending);
      }
    }
  });
}

void Group::connectEagerly(c10::Device device) {
  Route& route = nccl_.groupRoute(device);
  eagerDevice_ = device;
  nccl_.noteEager();
  if (!route.isConnected()) {
    runSetup(Kind::Connect, device, [&](PendingBatch& pending) {
      std::lock_guard lock(route.mutex);
      connect(route, pending);
    });
  }
}

// torch's name for the child may differ between ranks, so its identity comes from ours.
std::unique_ptr<Group> Group::makeChild(const std::vector<int>& members, GroupSpec spec, uint64_t salt) {
  auto own = std::ranges::find(members, spec_.rank);
  if (own == members.end()) {
    return nullptr;
  }
  spec.uid = hashCombine(spec_.uid, salt);
  for (int member : members) {
    spec.ranks.push_back(spec_.ranks[member]);
    spec.uid = hashCombine(spec.uid, member) | 1;
  }
  spec.parent = spec_.uid;
  spec.settings = spec_.settings;
  spec.rank = static_cast<int>(own - members.begin());
  return std::make_unique<Group>(session_, std::move(spec));
}

std::unique_ptr<Group> Group::split(const std::vector<int>& members, GroupSpec spec) {
  for (int member : members) {
    TORCH_CHECK_VALUE(member >= 0 && member < watched_->size(), "cannot split group ", watched_->label(), ": rank ",
                      member, " is out of range");
  }
  spec.servesCpu = spec_.servesCpu;
  std::unique_ptr<Group> child = makeChild(members, std::move(spec), ++splits_);
  if (eagerDevice_) {
    runSetup(Kind::Split, *eagerDevice_, [&](PendingBatch& pending) {
      std::lock_guard lock(nccl_.groupRoute(*eagerDevice_).mutex);
      nccl_.split(*eagerDevice_, child ? &child->nccl_ : nullptr, members.empty() ? 0 : members[0],
                  child ? child->spec_.rank : 0, pending);
    });
    if (child) {
      child->eagerDevice_ = eagerDevice_;
      child->nccl_.noteEager();
      child->noteConnection(DeviceType::Cuda, Connection::Ready);
    }
  }
  return child;
}

// The survivors make a new communicator through the store. ncclCommShrink would need each of them to have a live
// parent, and after a failure some have aborted theirs.
std::unique_ptr<Group> Group::shrink(const std::vector<int>& members, GroupSpec spec, bool abortFirst) {
  lostRanks_ = true;
  watched_->failureSeen = true;
  if (abortFirst) {
    runtime_.abortGroup(*watched_, concat("group ", watched_->label(), " was aborted by shrink_group"));
  }
  spec.servesCpu = spec_.servesCpu && !eagerDevice_;  // torch registers the new group for one device only.
  std::unique_ptr<Group> child = makeChild(members, std::move(spec), 0);
  TORCH_CHECK_VALUE(child, "an excluded rank must not call shrink_group");
  if (eagerDevice_) {
    child->connectEagerly(*eagerDevice_);
  }
  return child;
}

void Group::drain() {
  interpreter().withoutGil([&] { runtime_.drain(watched_.get()); });
}

std::optional<std::string> Group::tearDown() {
  runtime_.noteGroupDestroying(*watched_);
  setState(GroupState::Destroying);
  PendingRef pending = openSetup(Kind::Destroy, c10::kCPU);
  runtime_.drain(watched_.get());
  std::optional<std::string> unseen = runtime_.failures.unseenFailure(watched_.get());
  if (!unseen && !watched_->followedPeer) {
    watched_->failureSeen = true;
  }
  std::string reason = concat("group ", watched_->label(), " was destroyed");
  runtime_.table.finish(*pending, Outcome::Completed);
  // An orderly end would wait for peers that may be gone.
  if (lostRanks_ || watched_->failure != FailureKind::None) {
    runtime_.abortGroup(*watched_, reason);
  }
  watched_->close(reason);
  nccl_.teardown().destroyAll();
  if (gloo_) {
    gloo_->close();
  }
  setState(GroupState::Destroyed);
  runtime_.noteGroupDestroyed(*watched_);
  return unseen;
}

void Group::destroy() {
  if (runtime_.isInherited() || ended_.exchange(true)) {
    return;
  }
  std::optional<std::string> unseen;
  interpreter().withoutGil([&] { unseen = tearDown(); });
  if (unseen) {
    watched_->failureSeen = true;
    throwBackendError(*unseen);
  }
}

std::future<void> Group::startAbort() {
  if (runtime_.isInherited() || ended_.exchange(true)) {
    return std::async(std::launch::deferred, [] {});
  }
  watched_->failureSeen = true;
  interpreter().withoutGil(watched_->beforeAbort);
  // The second sentence is stock's, which programs look for.
  std::string reason =
      concat("group ", watched_->label(), " was aborted. NCCL communicator was aborted on rank ", spec_.rank);
  watched_->close(reason);
  nccl_.teardown().forget();
  std::future<void> aborted = startAbandonable(
      "frnccl-abort", [&runtime = runtime_, group = watched_, communicators = watched_->communicators(), reason] {
        runtime.abortGroup(*group, reason);
        runtime.noteGroupDestroyed(*group);
      });
  if (gloo_) {
    interpreter().withoutGil([&] {
      // What is pending must read aborted before its connections close.
      pollUntil([&] {
        return runtime_.table.select([&](const PendingBatch& pending) { return pending.group == watched_; }).empty();
      });
      gloo_->close();
    });
  }
  return aborted;
}

}  // namespace frnccl
