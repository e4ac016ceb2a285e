#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "record/numbering.h"
#include "record/recorder.h"

namespace frnccl {

// What a CUDA failure leads to. The first four are the values of TORCH_NCCL_ASYNC_ERROR_HANDLING.
// A CPU failure only ever raises, as it does with Gloo.
enum class ErrorHandling { None, AbortAndExit, Abort, Exit };

// A connection that can fail by itself, and whose stuck work can be ended.
class Abortable {
 public:
  virtual ~Abortable() = default;
  virtual std::optional<std::string> asyncError() = 0;
  // The latest warning of its library, which may be about another connection.
  virtual std::string lastWarning() { return {}; }
  // May never return.
  virtual void abort() = 0;
};

// The part of a group that background threads share. It holds no tensor and no Python object.
class WatchedGroup {
 public:
  WatchedGroup(uint64_t uid, std::vector<int> ranks, int rank, std::shared_ptr<Recorder> recorder,
               ErrorHandling handling)
      : uid(uid), ranks(std::move(ranks)), rank(rank), recorder(std::move(recorder)), errorHandling(handling) {}

  const uint64_t uid;
  const std::vector<int> ranks;  // Global ranks, by group rank.
  const int rank;
  const std::shared_ptr<Recorder> recorder;
  const ErrorHandling errorHandling;

  // Runs the program's abort hooks, in a bounded time. It is set once, before the group's first operation.
  std::function<void()> beforeAbort = [] {};

  Numbering numbering;                  // Guarded by the table's lock.
  std::atomic<int64_t> extensionMs{0};  // Added to timeouts until an operation issued under it completes.
  std::atomic<FailureKind> failure{FailureKind::None};  // The first.
  std::atomic<bool> failureSeen{false};                 // The program has been told, so it may choose to exit 0.
  std::atomic<bool> followedPeer{false};                // It failed because a peer had aborted it.

  // Whether waits on this group are by design, and no stall.
  bool isIdleAllowed() const { return idleAllowed_.load(std::memory_order_relaxed); }
  void allowIdle();

  int size() const { return static_cast<int>(ranks.size()); }

  void setName(const std::string& name, const std::string& desc);
  // What was last given to setName().
  std::tuple<std::string, std::string> torchNames() const;
  // As "tp [2, 3]".
  std::string label() const;

  // From now on the group refuses operations. A later reason replaces an earlier one.
  void close(std::string reason);
  bool isClosed() const { return closed_.load(std::memory_order_acquire); }
  std::string closeReason() const;

  void addCommunicator(const std::shared_ptr<Abortable>& communicator);
  std::vector<std::shared_ptr<Abortable>> communicators() const;

 private:
  mutable Mutex mutex_;  // A leaf.
  std::string name_ FRNCCL_GUARDED_BY(mutex_);
  std::string desc_ FRNCCL_GUARDED_BY(mutex_);
  std::string closeReason_ FRNCCL_GUARDED_BY(mutex_);
  std::atomic<bool> closed_{false};
  std::atomic<bool> idleAllowed_{false};
  std::vector<std::weak_ptr<Abortable>> communicators_ FRNCCL_GUARDED_BY(mutex_);
};

}  // namespace frnccl
