#include "watch/responder.h"

#include <unistd.h>

#include "base/text.h"
#include "base/thread.h"
#include "watch/ending.h"
#include "watch/failure_message.h"

namespace frnccl {
namespace {

constexpr Milliseconds kAbortLimit = 4s;
// For a thread that was blocked in the operation to raise, and show its traceback.
constexpr Milliseconds kTimeToRaise = 500ms;
// An error soon after a verdict is that failure spreading, as when a rank that timed out closes its connections.
constexpr Milliseconds kAftermath = 30s;

// All at once: one abort may wait for a kernel that only another can end.
void abortLinks(const std::vector<std::shared_ptr<Link>>& links) {
  std::vector<std::future<void>> aborts;
  for (const std::shared_ptr<Link>& link : links) {
    aborts.push_back(startAbandonable("frnccl-abort", [link] { link->abort(); }));
  }
  Time deadline = after(kAbortLimit);
  for (std::future<void>& abort : aborts) {
    abort.wait_until(deadline);
  }
}

ErrorHandling handlingOf(const WatchedGroup& group, const TicketRef& ticket) {
  return ticket && ticket->device == DeviceType::Cpu ? ErrorHandling::None : group.errorHandling;
}

}  // namespace

void Responder::fail(Ticket& ticket, Outcome outcome, const std::string& cause) {
  std::vector<Entry> entries = ledger_.fail(ticket, outcome);
  if (!entries.empty()) {
    std::string message = failureMessage(*ticket.group, entries, ticket.stack.get(), cause);
    FailureKind kind = outcome == Outcome::TimedOut ? FailureKind::Timeout : FailureKind::Transport;
    report({ticket.group, TicketRef(&ticket), std::move(message)}, kind, entries[0].record.id);
  }
}

void Responder::failGroup(const std::shared_ptr<WatchedGroup>& group, const std::string& cause) {
  if (group->isClosed()) {
    return;
  }
  std::vector<TicketRef> tickets =
      ledger_.pending([&](const Ticket& ticket) { return ticket.group == group && ticket.device == DeviceType::Cuda; });
  if (!tickets.empty()) {
    fail(*tickets.front(), Outcome::Failed, cause);
  }
  if ((tickets.empty() || !tickets.front()->hasFailed()) && group->failure == FailureKind::None) {
    report({group, {}, failureMessage(*group, {}, nullptr, cause)}, FailureKind::Transport, 0);
  }
}

void Responder::report(Incident incident, FailureKind kind, uint64_t record) {
  WatchedGroup& group = *incident.group;
  group.recorder->noteFailure(kind, record, incident.message);
  std::lock_guard lock(mutex_);
  if (FailureKind none = FailureKind::None; group.failure.compare_exchange_strong(none, kind) && incident.ticket) {
    std::erase_if(unseen_, [](const TicketRef& ticket) { return ticket->group->failureSeen.load(); });
    unseen_.push_back(incident.ticket);
  }
  if (handlingOf(group, incident.ticket) != ErrorHandling::None && !group.isClosed()) {
    group.close(incident.message);
  }
  incidents_.push_back(std::move(incident));
  if (!std::exchange(busy_, true)) {
    startThread("frnccl-failure", [this] { run(); });
  }
}

void Responder::run() {
  std::unique_lock lock(mutex_);
  while (!incidents_.empty()) {
    Incident incident = std::move(incidents_.front());
    incidents_.pop_front();
    lock.unlock();
    respond(incident);
    lock.lock();
  }
  busy_ = false;
  becameIdle_.notify_all();
}

void Responder::respond(Incident& incident) {
  Time since = Clock::now() - kAftermath;
  if (incident.ticket) {
    Time submitted = incident.ticket->clockStart();
    since = incident.ticket->outcome() == Outcome::TimedOut ? submitted : std::min(since, submitted);
  }
  if (std::string verdict = peers_.diagnose(since); !verdict.empty()) {
    incident.message += "\n  verdict    " + verdict;
  }

  ErrorHandling handling = handlingOf(*incident.group, incident.ticket);
  if (handling == ErrorHandling::Exit || handling == ErrorHandling::AbortAndExit) {
    tearDown(incident);
  }
  // A CUDA operation is seldom waited on by the host, so an exception alone might never be seen.
  if (!incident.ticket || incident.ticket->device == DeviceType::Cuda) {
    printLine("frnccl: DistBackendError: " + incident.message);
  }
  if (handling == ErrorHandling::Abort) {
    abortGroup(*incident.group, incident.message);
  }
  if (incident.ticket) {
    release({incident.ticket}, incident.message);
  }
}

void Responder::tearDown(Incident& incident) {
  WatchedGroup& group = *incident.group;
  exiting_ = true;
  group.close(incident.message);
  printLine("frnccl: DistBackendError: " + incident.message);
  noteEnd(End::Failure, 1, incident.message);
  std::vector<TicketRef> cancelled = cancelPending(nullptr);
  peers_.leave(/*takeJobDown=*/true);

  if (incident.ticket) {
    cancelled.push_back(incident.ticket);
  }
  release(cancelled, incident.message);
  std::this_thread::sleep_for(kTimeToRaise);
  if (group.errorHandling == ErrorHandling::AbortAndExit) {
    abortLinks(group.links());
  }
  ::_exit(1);
}

void Responder::exitProcess(const std::string& message) {
  exiting_ = true;
  printLine("frnccl: " + message);
  noteEnd(End::Failure, 1, message);
  peers_.leave(/*takeJobDown=*/false);
  ::_exit(1);
}

void Responder::abortGroup(WatchedGroup& group, const std::string& reason) {
  group.close(reason);
  std::vector<TicketRef> cancelled = cancelPending(&group);
  group.recorder->changeGroup(group.uid, [](GroupSlot& slot) { slot.state = GroupState::Aborted; });
  abortLinks(group.links());
  release(cancelled, reason);
}

std::vector<TicketRef> Responder::cancelPending(const WatchedGroup* group) {
  std::vector<TicketRef> tickets = ledger_.pending(
      [&](const Ticket& ticket) { return group ? ticket.group.get() == group : ticket.device == DeviceType::Cuda; });
  std::erase_if(tickets, [&](const TicketRef& ticket) { return ledger_.fail(*ticket, Outcome::Aborted).empty(); });
  return tickets;
}

void Responder::release(const std::vector<TicketRef>& tickets, const std::string& error) {
  Ledger::Callbacks callbacks;
  for (const TicketRef& ticket : tickets) {
    ledger_.release(*ticket, error, callbacks);
  }
  Ledger::runElsewhere(std::move(callbacks));
}

void Responder::awaitIdle() {
  std::unique_lock lock(mutex_);
  becameIdle_.wait(lock, [&] { return !busy_; });
}

std::optional<std::string> Responder::unseenFailure(const WatchedGroup* group) {
  awaitIdle();
  std::unique_lock lock(mutex_);
  std::vector<TicketRef> tickets = unseen_;
  lock.unlock();
  for (const TicketRef& ticket : tickets) {
    if (!ticket->isFinal() || ticket->group->failureSeen || (group && ticket->group.get() != group)) {
      continue;
    }
    // With error handling off nothing was aborted, and the operation may have been merely slow.
    bool finishedLate = ticket->outcome() == Outcome::TimedOut && !ticket->group->isClosed() && ticket->isOnDevice() &&
                        ticket->completion->hasFinished();
    if (!finishedLate) {
      return ticket->error();
    }
  }
  return std::nullopt;
}

}  // namespace frnccl
