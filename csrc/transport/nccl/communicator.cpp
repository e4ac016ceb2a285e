#include "transport/nccl/communicator.h"

#include <cstdlib>

#include "base/large_stack.h"
#include "base/thread.h"
#include "transport/errors.h"
#include "transport/nccl/cuda.h"
#include "transport/torch_versions.h"

namespace frnccl {
namespace {

using nccl::Result;

// NCCL's search of the topology runs on its caller's stack, and can need more than the 2 MiB that a thread gets under
// `ulimit -s unlimited`.
constexpr size_t kInitStackBytes = 16 << 20;
constexpr size_t kMostFutureStreams = 8;

std::shared_future<void> startCreation(std::function<void()> blocking) {
  return withPeers(
      [&] { return startAbandonable("frnccl-connect", [blocking] { runOnLargeStack(kInitStackBytes, blocking); }); });
}

void awaitCreation(const std::shared_future<void>& done, const PendingBatch& pending) {
  while (done.wait_for(20ms) != std::future_status::ready) {
    if (pending.outcome() != Outcome::Pending) {
      throw TransportError("the communicator was given up");
    }
  }
  nccl::raisingRefusals([&] { done.get(); });
}

// torch makes its registry of communicators at the first publication, and destroys it at exit, while ours may still be
// ending. Exit handlers run newest first, so one that is added after a publication comes before that.
std::atomic<bool> registryIsGone{false};

void publishUntilExit(const std::string& groupName, nccl::Comm handle, c10::Device device) {
  publishForSymmetricMemory(groupName, handle, device);
  static std::once_flag watched;
  std::call_once(watched, [] { std::atexit([] { registryIsGone = true; }); });
}

}  // namespace

Communicator::Communicator(const WatchedGroup& group, c10::Device device, CommunicatorOptions options)
    : device(device),
      stream(cuda::takeStream(device, options.highPriority)),
      undelivered(group.rank, group.size()),
      options_(std::move(options)) {}

void Communicator::create(std::vector<nccl::UniqueId> ids, int size, int rank, PendingBatch& pending) {
  if (!creation_.valid()) {
    creation_ = startCreation([this, self = shared_from_this(), ids = std::move(ids), size, rank]() mutable {
      cuda::dedicateThread(device);
      nccl::Config config = options_.linkedConfig();
      int count = static_cast<int>(ids.size());
      adoptNewborn(count == 1 ? nccl::api().CommInitRankConfig(&newborn_, size, ids[0], rank, &config)
                              : nccl::api().CommInitRankScalable(&newborn_, size, rank, count, ids.data(), &config),
                   "ncclCommInitRank");
    });
  }
  awaitCreation(creation_, pending);
}

void Communicator::split(const std::shared_ptr<Communicator>& child, int color, int key, PendingBatch& pending) {
  auto done = startCreation([this, self = shared_from_this(), child, color, key] {
    cuda::dedicateThread(device);
    Communicator& receiver = child ? *child : *this;
    nccl::Config config = receiver.options_.linkedConfig();
    receiver.newborn_ = nullptr;
    auto call = [&](nccl::Comm parent) {
      Result result = nccl::api().CommSplit(parent, color, key, &receiver.newborn_, &config);
      // A nonblocking split may return success while it is still in progress.
      return result == Result::Success ? Result::InProgress : result;
    };
    nccl::check(use(call), "ncclCommSplit");
    if (child) {
      pollUntil([&] { return std::atomic_ref(child->newborn_).load() != nullptr || child->aborting_ || aborting_; });
      child->adoptNewborn(Result::InProgress, "ncclCommSplit");
    }
  });
  awaitCreation(done, pending);
}

void Communicator::adoptNewborn(Result result, const char* call) {
  try {
    nccl::check(result == Result::InProgress ? awaitReady(newborn_) : result, call);
  } catch (const std::exception&) {
    // Otherwise it would keep its memory and, if it is still waiting for its peers, a spinning thread.
    if (newborn_) {
      nccl::api().CommAbort(std::exchange(newborn_, nullptr));
    }
    throw;
  }
  nccl::forgetLastWarning();
  handle_ = newborn_;
  created_ = true;
  if (aborting_) {
    abort();  // Its peers came after we had given up.
  }
}

void Communicator::call(const char* name, const std::function<Result(nccl::Comm)>& function) {
  cuda::QueryGuard guard(device);
  nccl::check(use(function), name);
}

void Communicator::publishAs(const std::string& groupName) {
  std::lock_guard lock(publicationMutex_);
  nccl::Comm handle = groupName.empty() ? nullptr : handle_.load();
  if (published_ == std::pair(groupName, handle) || registryIsGone) {
    return;
  }
  if (auto [oldName, oldHandle] = std::exchange(published_, {groupName, handle}); oldHandle) {
    retireForSymmetricMemory(oldName, oldHandle, device);
  }
  if (handle) {
    publishUntilExit(groupName, handle, device);
  }
}

void Communicator::forgetPublication() {
  std::lock_guard lock(publicationMutex_);
  published_ = {};
}

nccl::Comm Communicator::liveHandle() const {
  nccl::Comm handle = handle_;
  if (!handle || aborting_) {
    throw TransportError("the communicator was aborted or destroyed");
  }
  return handle;
}

Result Communicator::awaitReady(nccl::Comm handle) {
  Result state = Result::InProgress;
  pollUntil([&] {
    if (aborting_ || !handle) {
      throw TransportError("the communicator was aborted");
    }
    Result result = nccl::api().CommGetAsyncError(handle, &state);
    state = result == Result::Success ? state : result;
    return state != Result::InProgress;
  });
  return state;
}

// A communicator runs its batches in order, so a wait for an earlier one holds up no wait for a later one.
c10::Stream Communicator::streamForFuture(uint64_t launch) {
  std::lock_guard lock(futureStreamsMutex_);
  auto later = futureStreams_.upper_bound(launch);
  if (later == futureStreams_.begin() && futureStreams_.size() < kMostFutureStreams) {
    return futureStreams_.emplace(launch, cuda::takeStream(device, /*highPriority=*/false))->second;
  }
  auto node = futureStreams_.extract(later == futureStreams_.begin() ? later : std::prev(later));
  node.key() = std::max(node.key(), launch);
  return futureStreams_.insert(std::move(node))->second;
}

std::optional<std::string> Communicator::asyncError() {
  // Not a pure read. Whoever holds the lock is inside NCCL, and gets any error from there.
  std::unique_lock lock(mutex_, std::try_to_lock);
  nccl::Comm handle = handle_;
  Result state = Result::Success;
  if (!lock || !handle || aborting_ || nccl::api().CommGetAsyncError(handle, &state) != Result::Success) {
    return std::nullopt;
  }
  // A nonblocking communicator goes on reporting an argument that it has refused, and the caller has been told of that.
  bool isNews = state != Result::Success && state != Result::InProgress && state != Result::InvalidArgument;
  return isNews ? std::optional(nccl::describe(state)) : std::nullopt;
}

// An abort frees the communicator, so a caller inside NCCL must leave first. One that is blocked there is released by a
// revoke, which frees nothing, or else only by the abort itself.
void Communicator::abort() {
  aborting_ = true;
  std::unique_lock lock(mutex_, std::defer_lock);
  bool isFree = pollUntil([&] { return !handle_ || lock.try_lock(); }, after(500ms));
  nccl::Comm handle = handle_.exchange(nullptr);
  if (!handle) {
    return;
  }
  cuda::dedicateThread(device);
  if (!isFree && nccl::api().CommRevoke) {
    nccl::api().CommRevoke(handle, 0);
    pollUntil([&] { return lock.try_lock(); }, after(2s));
  }
  if (lock) {
    lock.unlock();
  }
  publishAs("");
  nccl::api().CommAbort(handle);
}

void Communicator::destroy() {
  std::unique_lock lock(mutex_);
  nccl::Comm handle = handle_.exchange(nullptr);
  lock.unlock();
  if (!handle) {
    return;
  }
  cuda::dedicateThread(device);
  publishAs("");
  Result result = nccl::api().CommFinalize(handle);
  if ((result == Result::InProgress ? awaitReady(handle) : result) != Result::Success) {
    nccl::api().CommAbort(handle);
  } else if (nccl::api().CommDestroy(handle) == Result::Success) {
    cuda::returnStream(stream, options_.highPriority);
    std::lock_guard streams(futureStreamsMutex_);
    for (const auto& [launch, spare] : std::exchange(futureStreams_, {})) {
      cuda::returnStream(spare, /*highPriority=*/false);
    }
  }
}

}  // namespace frnccl
