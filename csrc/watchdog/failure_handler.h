#pragma once

#include <deque>

#include "pending/pending_table.h"
#include "watchdog/worlds.h"

namespace frnccl {

// The failure sequence: record it, get the job's verdict, abort, then raise or exit. Each step has a deadline. Waiters
// are released last, because the first rank to exit makes the launcher stop the rest.
class FailureHandler {
 public:
  // `exit` ends the process with status 1.
  FailureHandler(PendingTable& table, Diagnoser& diagnoser, std::function<void()> exit)
      : table_(table), diagnoser_(diagnoser), exit_(std::move(exit)) {}

  // Waits for a failure, and goes through the sequence for it. One thread calls it.
  void handleNext();

  // Returns at once. Does nothing if the batch has an outcome already.
  void fail(PendingBatch& pending, Outcome outcome, const std::string& cause);
  // For an error of a communicator. It goes to the group's oldest batch, if there is one.
  void failGroup(const std::shared_ptr<WatchedGroup>& group, const std::string& cause);

  // Ends the group's pending batches with `reason`, and aborts its communicators.
  void abortGroup(WatchedGroup& group, const std::string& reason);

  // Ends the process with status 1.
  void exitProcess(const std::string& message);
  bool isExiting() const { return exiting_.load(std::memory_order_relaxed); }

  // Returns once every failure so far has its final message.
  void awaitIdle();

  // The message of a failure that the program was never told of: in `group`, or in any if that is null.
  std::optional<std::string> unseenFailure(const WatchedGroup* group);
  // The process has joined another world, so the groups that its peers aborted are behind it.
  void noteNewStart();

  // Whether `text` quotes an error that this handler gave to the program. DDP and others wrap those in their own.
  bool isOwnError(std::string_view text);

 private:
  struct Incident {
    std::shared_ptr<WatchedGroup> group;
    PendingRef pending;  // Null for an error of an idle communicator.
    std::string message;
  };

  void report(Incident incident, FailureKind kind, uint64_t record);
  void respond(Incident& incident);
  void exitAfter(Incident& incident);
  // Decides first, because an abort lets stuck kernels finish. `group` null means all CUDA batches.
  std::vector<PendingRef> cancelPending(const WatchedGroup* group);
  void release(const std::vector<PendingRef>& batches, const std::string& error);

  PendingTable& table_;
  Diagnoser& diagnoser_;
  const std::function<void()> exit_;
  std::atomic<bool> exiting_{false};

  Mutex mutex_;  // A group's lock is taken under it.
  std::condition_variable changed_;
  std::deque<Incident> incidents_ FRNCCL_GUARDED_BY(mutex_);  // The first stays until it has been handled.
  std::vector<PendingRef> unseen_ FRNCCL_GUARDED_BY(mutex_);  // The first of each group.
  std::deque<std::string> errors_ FRNCCL_GUARDED_BY(mutex_);  // The first lines of the latest.
};

}  // namespace frnccl
