#include "watch/ledger.h"

#include <unordered_set>

#include "base/thread.h"
#include "record/shared_memory.h"

namespace frnccl {

void TicketRef::drop() {
  if (ticket_->references_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    ticket_->ledger_.recycle(ticket_);
  }
}

TicketRef Ledger::acquire() {
  std::lock_guard lock(freeMutex_);
  if (free_.empty()) {
    return TicketRef(new Ticket(*this));
  }
  TicketRef ticket(free_.back());
  free_.pop_back();
  return ticket;
}

// Tickets are never freed: destroying an event is a CUDA call, which this thread may not be free to make.
void Ledger::recycle(Ticket* ticket) {
  ticket->group.reset();
  ticket->stack.reset();
  ticket->entries.clear();
  ticket->error_.clear();
  ticket->outcome_.store(Outcome::Pending, std::memory_order_relaxed);
  ticket->final_.store(false, std::memory_order_relaxed);
  ticket->onDevice_.store(false, std::memory_order_relaxed);
  ticket->stallSeen_ = false;
  std::lock_guard lock(freeMutex_);
  free_.push_back(ticket);
}

void Ledger::open(Ticket& ticket, std::span<const int64_t> signatures) {
  int64_t createdNs = wallNs();
  bool progressesAlone = ticket.device == DeviceType::Cuda;
  for (Entry& entry : ticket.entries) {
    entry.record.createdNs = createdNs;
    progressesAlone |= !isTransfer(entry.record.kind);
  }
  // Teardown has a bound of its own, and a peer that is late for it is no failure.
  bool timed = progressesAlone && ticket.entries[0].record.kind != Kind::Destroy;
  ticket.clockStart_.store(timed ? Clock::now() : kNever, std::memory_order_relaxed);
  ticket.references_.fetch_add(1, std::memory_order_relaxed);

  std::lock_guard lock(mutex_);
  ticket.group->numbering.number(ticket.entries);
  ticket.group->recorder->commit(ticket.entries, signatures);
  ticket.previous_ = std::exchange(newest_, &ticket);
  ticket.next_ = nullptr;
  (ticket.previous_ ? ticket.previous_->next_ : oldest_) = &ticket;
}

void Ledger::advance(Ticket& ticket, Phase phase) {
  amend(ticket, [&](Record& record, size_t) { record.phase = phase; });
}

Time Ledger::noteAwaited(Ticket& ticket, Milliseconds timeout) {
  std::lock_guard lock(mutex_);
  if (ticket.clockStart() == kNever) {
    ticket.timeout = timeout > 0ms ? timeout : ticket.timeout;
    ticket.clockStart_.store(Clock::now(), std::memory_order_relaxed);
  }
  amendLocked(ticket, [](Record& record, size_t) { record.flags |= kAwaited; });
  return after(ticket.clockStart(), ticket.timeout);
}

void Ledger::noteStarted(Ticket& ticket) {
  int64_t nowNs = wallNs();
  amend(ticket, [&](Record& record, size_t) {
    record.phase = Phase::Started;
    record.startedUs = static_cast<uint32_t>(std::clamp<int64_t>((nowNs - record.createdNs) / 1000, 1, UINT32_MAX));
  });
}

void Ledger::enqueue(Ticket& ticket) {
  ticket.onDevice_.store(true, std::memory_order_release);
  std::lock_guard lock(mutex_);
  amendLocked(ticket, [](Record& record, size_t) { record.phase = Phase::Queued; });
  enqueued_.emplace_back(&ticket);
}

void Ledger::completeMember(Ticket& ticket, size_t member, int source) {
  int64_t nowNs = wallNs();
  std::lock_guard lock(mutex_);
  Entry& entry = ticket.entries[member];
  if (entry.record.outcome != Outcome::Pending) {
    return;
  }
  if (source >= 0) {
    entry.record.peer = source;
    ticket.group->numbering.numberTransfer(entry.record);
  }
  entry.record.phase = Phase::Started;
  entry.record.outcome = Outcome::Completed;
  entry.record.finishedNs = nowNs;
  ticket.group->recorder->update(entry);
}

// The caller holds a reference, so the list's is not the last.
void Ledger::settleLocked(Ticket& ticket, Outcome outcome) {
  int64_t nowNs = wallNs();
  amendLocked(ticket, [&](Record& record, size_t) {
    record.phase = outcome == Outcome::Completed ? Phase::Started : record.phase;
    record.outcome = outcome;
    record.finishedNs = nowNs;
  });
  ticket.outcome_.store(outcome, std::memory_order_release);
  (ticket.previous_ ? ticket.previous_->next_ : oldest_) = ticket.next_;
  (ticket.next_ ? ticket.next_->previous_ : newest_) = ticket.previous_;
  ticket.references_.fetch_sub(1, std::memory_order_relaxed);
}

void Ledger::finish(Ticket& ticket, Outcome outcome, Callbacks* deferred) {
  std::unique_lock lock(mutex_);
  if (ticket.outcome() != Outcome::Pending) {
    return;
  }
  if (outcome == Outcome::Rejected) {
    ticket.group->numbering.retract(ticket.entries);
  } else if (outcome == Outcome::Completed && ticket.isOnDevice()) {
    ticket.completion->readDigests(ticket.entries);
  }
  if (int64_t granted = ticket.extensionMs; granted != 0 && outcome == Outcome::Completed) {
    ticket.group->extensionMs.compare_exchange_strong(granted, 0);
  }
  settleLocked(ticket, outcome);
  makeFinal(ticket, std::move(lock), deferred);
}

std::vector<Entry> Ledger::fail(Ticket& ticket, Outcome outcome) {
  std::lock_guard lock(mutex_);
  if (ticket.outcome() != Outcome::Pending) {
    return {};
  }
  settleLocked(ticket, outcome);
  return ticket.entries;
}

void Ledger::release(Ticket& ticket, std::string error, Callbacks& deferred) {
  std::unique_lock lock(mutex_);
  ticket.error_ = std::move(error);
  makeFinal(ticket, std::move(lock), &deferred);
}

void Ledger::makeFinal(Ticket& ticket, std::unique_lock<std::mutex> lock, Callbacks* deferred) {
  ticket.final_.store(true, std::memory_order_release);
  Callbacks callbacks = std::exchange(ticket.callbacks_, {});
  bool hasWaiters = ticket.waiters_ > 0;
  lock.unlock();
  if (hasWaiters) {
    ticket.becameFinal_.notify_all();
  }
  for (std::function<void()>& callback : callbacks) {
    deferred ? deferred->push_back(std::move(callback)) : callback();
  }
}

void Ledger::runElsewhere(Callbacks callbacks) {
  if (!callbacks.empty()) {
    startAbandonable("frnccl-callback", [callbacks = std::move(callbacks)] {
      for (const std::function<void()>& callback : callbacks) {
        callback();
      }
    });
  }
}

bool Ledger::awaitFinal(Ticket& ticket, Time deadline) {
  if (ticket.isFinal()) {
    return true;
  }
  std::unique_lock lock(mutex_);
  auto isFinal = [&] { return ticket.isFinal(); };
  ++ticket.waiters_;
  if (deadline == kNever) {
    ticket.becameFinal_.wait(lock, isFinal);
  } else {
    ticket.becameFinal_.wait_until(lock, deadline, isFinal);
  }
  --ticket.waiters_;
  return isFinal();
}

void Ledger::whenFinal(Ticket& ticket, std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (ticket.isFinal()) {
    lock.unlock();
    callback();
  } else {
    ticket.callbacks_.push_back(std::move(callback));
  }
}

std::vector<TicketRef> Ledger::pending(const std::function<bool(const Ticket&)>& wanted) {
  std::vector<TicketRef> tickets;
  std::lock_guard lock(mutex_);
  for (Ticket* ticket = oldest_; ticket; ticket = ticket->next_) {
    if (wanted(*ticket)) {
      tickets.emplace_back(ticket);
    }
  }
  return tickets;
}

void Ledger::takeEnqueued(std::vector<TicketRef>& tickets) {
  std::lock_guard lock(mutex_);
  tickets.swap(enqueued_);
}

std::vector<TicketRef> Ledger::takeStalled(Time cutoff) {
  return pending([&](const Ticket& ticket) {
    return ticket.clockStart() < cutoff && !std::exchange(const_cast<Ticket&>(ticket).stallSeen_, true);
  });
}

void Ledger::preservePending(Recorder& recorder) {
  std::unordered_set<uint32_t> channels;
  std::lock_guard lock(mutex_);
  uint64_t first = observe(recorder.trace().header().lastRecord) + 1;
  for (Ticket* ticket = oldest_; ticket; ticket = ticket->next_) {
    if (ticket->group->recorder.get() != &recorder) {
      continue;
    }
    first = std::min(first, ticket->entries[0].record.id);
    if (!recorder.hasWrappedPast(ticket->entries[0].record.id)) {
      break;
    }
    for (Entry& entry : ticket->entries) {
      // A transfer that nobody waits on is no evidence of a hang, and must not use up the room.
      if (entry.record.outcome == Outcome::Pending && ticket->clockStart() != kNever &&
          channels.insert(entry.channel).second) {
        recorder.hold(entry);
      }
    }
  }
  recorder.noteFirstPending(first);
}

uint64_t Ledger::collectivesIssued(const WatchedGroup& group, DeviceType device) {
  std::lock_guard lock(mutex_);
  return group.numbering.collectives(device);
}

}  // namespace frnccl
