#include "transport/nccl/teardown.h"

#include <cstdlib>
#include <set>

#include "base/text.h"
#include "base/thread.h"

namespace frnccl {
namespace {

// A communicator that owes no data and takes longer is left to its thread. The cause may be a healthy peer that is
// still saving a checkpoint, so this is no error.
constexpr Milliseconds kDestroyLimit = 10s;
// For one that a CUDA graph may hold, or while an earlier one is stuck, when there is little to hope for.
constexpr Milliseconds kShortDestroyLimit = 200ms;

// What a rank says of itself in the store, on each group.
constexpr std::string_view kDone = "done";
constexpr std::string_view kWaitsElsewhere = "waits";

struct Teardowns {
  std::mutex mutex;  // A leaf.
  std::set<std::shared_ptr<Teardown>> due;
  std::vector<std::shared_future<void>> overran;  // Destroys that had the full limit.
  std::vector<std::function<void()>> postponed;   // Waits for delivery.
  bool handlesExit = false;
};

std::set<std::shared_ptr<Teardown>> dueTeardowns() {
  Teardowns& all = PerProcess<Teardowns>::get();
  std::lock_guard lock(all.mutex);
  return all.due;
}

bool isDone(const std::shared_future<void>& future, Time deadline = {}) {
  return future.wait_until(deadline) == std::future_status::ready;
}

}  // namespace

struct Teardown::Closing {
  std::shared_future<void> destroyed;
  std::vector<int> recipients;
  bool wasCaptured;
};

Teardown::Teardown(const TransportContext& context)
    : runtime_(context.runtime), group_(context.group), timeout_(context.timeout), dialStore_(context.dialStore) {}

void Teardown::add(std::shared_ptr<Communicator> communicator) {
  std::unique_lock own(mutex_);
  communicators_.push_back(std::move(communicator));
  own.unlock();
  Teardowns& all = PerProcess<Teardowns>::get();
  std::lock_guard lock(all.mutex);
  all.due.insert(shared_from_this());
  // Exit handlers run newest first: the runtime's waits for operations in flight, then comes ours, and then CUDA's.
  if (!std::exchange(all.handlesExit, true)) {
    ::on_exit(onExit, nullptr);
    runtime_.runFirstAtExit();
  }
}

void Teardown::onExit(int status, void*) {
  if (!PerProcess<Teardowns>::peek() || status != 0) {
    return;
  }
  // All at once, since each may wait for a peer to get to the same group.
  std::vector<std::future<void>> running;
  try {
    for (const std::shared_ptr<Teardown>& teardown : dueTeardowns()) {
      running.push_back(startAbandonable("frnccl-destroy", [teardown] { teardown->run(/*exiting=*/true); }));
    }
  } catch (const std::exception& error) {
    warn(concat("cannot wait for sent data to arrive: ", error.what()));
  }
  for (const std::future<void>& teardown : running) {
    teardown.wait();
  }
  awaitPostponed();
}

std::vector<std::shared_ptr<Communicator>> Teardown::forget() {
  Teardowns& all = PerProcess<Teardowns>::get();
  std::scoped_lock lock(all.mutex, mutex_);
  all.due.erase(shared_from_this());
  return std::exchange(communicators_, {});
}

std::string Teardown::keyOf(std::string_view state, int rank) const {
  return concat("/frnccl/", group_->uid, "/", state, "/", rank);
}

std::unique_ptr<StoreClient> Teardown::announce(std::string_view state) const {
  try {
    std::unique_ptr<StoreClient> store = dialStore_();
    if (store) {
      store->claim(keyOf(state, group_->rank), "1");
    }
    return store;
  } catch (const StoreLost&) {
    return nullptr;
  }
}

// The communicators go all at once, since ranks may have first used their pairs in different orders. At exit those that
// owe nothing are left to the operating system.
void Teardown::run(bool exiting) {
  std::vector<std::shared_ptr<Communicator>> communicators = forget();
  Teardowns& all = PerProcess<Teardowns>::get();
  std::unique_lock lock(all.mutex);
  std::erase_if(all.overran, [](const auto& destroyed) { return isDone(destroyed); });
  bool isHopeless = !all.overran.empty();
  lock.unlock();

  std::vector<Closing> closings;
  for (const std::shared_ptr<Communicator>& communicator : communicators) {
    if (exiting) {
      communicator->forgetPublication();
    }
    bool isSound = communicator->handle() && group_->failure == FailureKind::None;
    std::vector<int> recipients = isSound ? communicator->undelivered.recipients() : std::vector<int>();
    if (communicator->handle() && !(exiting && recipients.empty())) {
      closings.push_back({startAbandonable("frnccl-destroy", [communicator] { communicator->destroy(); }),
                          std::move(recipients), communicator->wasCaptured});
    }
  }
  std::unique_ptr<StoreClient> store;
  if (std::ranges::any_of(communicators, [](const auto& each) { return each->undelivered.hasCarriedAny(); })) {
    store = announce(kDone);
  }

  Time start = Clock::now();
  for (const Closing& closing : closings) {
    bool isShort = exiting || isHopeless || closing.wasCaptured;
    if (!isDone(closing.destroyed, after(start, isShort ? kShortDestroyLimit : kDestroyLimit)) && !isShort) {
      std::lock_guard relock(all.mutex);
      all.overran.push_back(closing.destroyed);
    }
    Time deadline = after(start, *timeout_);
    if (!awaitDelivery(closing, store, deadline, /*mayPostpone=*/!exiting && !dueTeardowns().empty())) {
      std::lock_guard relock(all.mutex);
      all.postponed.emplace_back([self = shared_from_this(), closing, deadline] {
        std::unique_ptr<StoreClient> again = self->announce(kDone);
        self->awaitDelivery(closing, again, deadline, /*mayPostpone=*/false);
      });
    }
  }
  if (!exiting && dueTeardowns().empty()) {
    awaitPostponed();
  }
}

void Teardown::awaitPostponed() {
  Teardowns& all = PerProcess<Teardowns>::get();
  std::unique_lock lock(all.mutex);
  std::vector<std::function<void()>> waits = std::exchange(all.postponed, {});
  lock.unlock();
  for (const std::function<void()>& wait : waits) {
    wait();
  }
}

bool Teardown::awaitDelivery(const Closing& closing, std::unique_ptr<StoreClient>& store, Time deadline,
                             bool mayPostpone) const {
  bool hasAnnounced = false;
  auto recipient = closing.recipients.begin();
  while (recipient != closing.recipients.end() && !isDone(closing.destroyed)) {
    if (!store) {
      // A graph may keep the destroy from ever finishing.
      isDone(closing.destroyed, closing.wasCaptured ? after(kDestroyLimit) : deadline);
      return true;
    }
    try {
      if (store->await(keyOf(kDone, *recipient), after(kShortDestroyLimit))) {
        ++recipient;
      } else if (Clock::now() >= deadline) {
        warn(concat("rank ", group_->ranks[group_->rank], ": what it last sent to rank ", group_->ranks[*recipient],
                    " on group ", group_->label(), " may be lost: that rank has not finished with the group, and",
                    " the group's timeout has passed"));
        return true;
      } else if (mayPostpone && !std::exchange(hasAnnounced, true)) {
        std::ranges::for_each(dueTeardowns(), [](const auto& other) { other->announce(kWaitsElsewhere); });
      } else if (mayPostpone && !store->peek(keyOf(kWaitsElsewhere, *recipient)).empty()) {
        return false;
      }
    } catch (const StoreLost&) {
      store = nullptr;
    }
  }
  return true;
}

}  // namespace frnccl
