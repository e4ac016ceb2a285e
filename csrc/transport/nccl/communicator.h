#pragma once

#include <c10/core/Stream.h>

#include <future>
#include <map>

#include "pending/pending_batch.h"
#include "transport/nccl/options.h"
#include "transport/nccl/undelivered.h"

namespace frnccl {

// The life of one NCCL communicator and its stream. Blocking and nonblocking ones are both handled, because
// NCCL_COMM_BLOCKING overrides whatever we ask for.
class Communicator final : public Abortable, public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const WatchedGroup& group, c10::Device device, CommunicatorOptions options);

  // These block on a thread of their own, which is abandoned if `pending` fails first. They throw TransportError or,
  // if NCCL refuses the configuration, DistBackendError. After either, create() does not start again, but reports on
  // the first attempt.
  void create(std::vector<nccl::UniqueId> ids, int size, int rank, PendingBatch& pending);
  // `child` is null on a rank that joins none.
  void split(const std::shared_ptr<Communicator>& child, int color, int key, PendingBatch& pending);

  bool isCreated() const { return created_.load(std::memory_order_acquire); }

  // Null unless it is live.
  nccl::Comm handle() const { return handle_; }

  // Runs `calls(handle)`, which returns NCCL's result, and waits until they are on their stream.
  template <class Calls>
  nccl::Result use(Calls&& calls) {
    std::lock_guard lock(mutex_);
    nccl::Comm handle = liveHandle();
    nccl::Result result = calls(handle);
    return result == nccl::Result::InProgress ? awaitReady(handle) : result;
  }
  // As use(), for one call from any thread. It throws TransportError if that fails.
  void call(const char* name, const std::function<nccl::Result(nccl::Comm)>& function);
  // For `calls` to use between two of NCCL's.
  nccl::Result awaitReady(nccl::Comm handle);

  // Lets torch's symmetric memory find it under this name, until it ends. An empty name withdraws it.
  void publishAs(const std::string& groupName);
  // For the process's exit, when torch may have destroyed the registry that it was published in.
  void forgetPublication();

  // A stream for a future to wait on the batch with this launch number. No later batch has been waited on there.
  c10::Stream streamForFuture(uint64_t launch);

  std::optional<std::string> asyncError() override;
  std::string lastWarning() override { return nccl::lastWarning(); }
  // These two may never return, and need a thread of their own.
  void abort() override;
  // Waits for every CUDA graph that captured it, and may wait for its peers.
  void destroy();

  const c10::Device device;
  const c10::Stream stream;  // For asynchronous operations.
  std::atomic<uint64_t> launches{0};
  std::atomic<bool> wasCaptured{false};
  Undelivered undelivered;

 private:
  nccl::Comm liveHandle() const;
  void adoptNewborn(nccl::Result result, const char* call);

  const CommunicatorOptions options_;
  std::mutex mutex_;  // NCCL allows one thread at a time in a communicator.
  std::atomic<nccl::Comm> handle_{nullptr};
  std::atomic<bool> created_{false};
  std::atomic<bool> aborting_{false};
  nccl::Comm newborn_ = nullptr;  // A nonblocking call writes here later.
  std::shared_future<void> creation_;

  std::mutex publicationMutex_;  // Only torch's own locks are taken under it.
  std::pair<std::string, nccl::Comm> published_;

  std::mutex futureStreamsMutex_;                       // A leaf.
  std::multimap<uint64_t, c10::Stream> futureStreams_;  // By the latest launch that each has waited on.
};

}  // namespace frnccl
