#pragma once

#include "watch/ticket.h"

namespace frnccl {

// Every unfinished batch of the process. Each change of a batch's state goes through here and into its records, so
// that exactly one outcome wins: an operation that has timed out can never complete.
class Ledger {
 public:
  using Callbacks = std::vector<std::function<void()>>;

  TicketRef acquire();

  // Numbers the batch, commits its records and starts its deadline. A CPU send or receive makes no visible progress
  // until someone waits, so its deadline starts in noteAwaited().
  void open(Ticket& ticket, std::span<const int64_t> signatures);

  // Changes the records of a batch that are still pending. `change` gets each with its position, under the lock.
  template <class Change>
  void amend(Ticket& ticket, Change&& change) {
    std::lock_guard lock(mutex_);
    amendLocked(ticket, change);
  }

  void advance(Ticket& ticket, Phase phase);
  // Returns the batch's deadline. A positive `timeout` replaces that of a batch whose deadline starts here.
  Time noteAwaited(Ticket& ticket, Milliseconds timeout = 0ms);
  void noteStarted(Ticket& ticket);
  // The batch is on its stream, and `completion` is valid: the poller takes over.
  void enqueue(Ticket& ticket);
  // One member of a CPU batch is done. `source` is the peer of a receive from any source.
  void completeMember(Ticket& ticket, size_t member, int source = -1);

  // Ends a batch that did not fail, unless it has an outcome already. Its callbacks run here or, since they may need
  // the GIL, are added to `deferred`.
  void finish(Ticket& ticket, Outcome outcome, Callbacks* deferred = nullptr);
  // Decides a failure, and returns a copy of the records if this call was the first. release() must follow.
  std::vector<Entry> fail(Ticket& ticket, Outcome outcome);
  void release(Ticket& ticket, std::string error, Callbacks& deferred);
  static void runElsewhere(Callbacks callbacks);

  bool awaitFinal(Ticket& ticket, Time deadline = kNever);
  void whenFinal(Ticket& ticket, std::function<void()> callback);

  // In order of submission. `wanted` runs under the lock.
  std::vector<TicketRef> pending(const std::function<bool(const Ticket&)>& wanted);
  // Moves the batches enqueued since the last call into `tickets`, which is empty.
  void takeEnqueued(std::vector<TicketRef>& tickets);
  // The batches waiting since before `cutoff` that no earlier call returned.
  std::vector<TicketRef> takeStalled(Time cutoff);
  // Keeps each channel's oldest pending batch from being lost to the ring, and tells `recorder` where they begin.
  void preservePending(Recorder& recorder);
  uint64_t collectivesIssued(const WatchedGroup& group, DeviceType device);

 private:
  friend class TicketRef;

  template <class Change>
  void amendLocked(Ticket& ticket, Change&& change) {
    ticket.group->recorder->amend(ticket.entries, change);
  }
  void settleLocked(Ticket& ticket, Outcome outcome);
  void makeFinal(Ticket& ticket, std::unique_lock<std::mutex> lock, Callbacks* deferred);
  void recycle(Ticket* ticket);

  // Only a recorder's lock is taken under it. No call of CUDA, NCCL, Python or the store is made under it.
  std::mutex mutex_;
  Ticket* oldest_ = nullptr;  // The list holds a reference to each of its tickets.
  Ticket* newest_ = nullptr;
  std::vector<TicketRef> enqueued_;

  std::mutex freeMutex_;  // A leaf.
  std::vector<Ticket*> free_;
};

}  // namespace frnccl
