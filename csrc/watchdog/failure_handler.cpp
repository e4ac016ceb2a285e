#include "watchdog/failure_handler.h"

#include "base/text.h"
#include "base/thread.h"
#include "watchdog/ending.h"
#include "watchdog/failure_message.h"
#include "watchdog/timeouts.h"

namespace frnccl {
namespace {

constexpr size_t kErrorsKept = 64;

// All at once: one abort may wait for a kernel that only another can end.
void abortAll(const std::vector<std::shared_ptr<Abortable>>& communicators) {
  std::vector<std::future<void>> aborts;
  for (const std::shared_ptr<Abortable>& communicator : communicators) {
    aborts.push_back(startAbandonable("frnccl-abort", [communicator] { communicator->abort(); }));
  }
  Time deadline = after(timeouts::kAbort);
  for (std::future<void>& abort : aborts) {
    abort.wait_until(deadline);
  }
}

ErrorHandling handlingOf(const WatchedGroup& group, const PendingRef& pending) {
  return pending && pending->device == DeviceType::Cpu ? ErrorHandling::None : group.errorHandling;
}

}  // namespace

void FailureHandler::fail(PendingBatch& pending, Outcome outcome, const std::string& cause) {
  std::vector<Entry> entries = table_.fail(pending, outcome);
  if (!entries.empty()) {
    std::string message = failureMessage(*pending.group, entries, pending.stack.get(), cause);
    FailureKind kind = outcome == Outcome::TimedOut ? FailureKind::Timeout : FailureKind::Transport;
    report({pending.group, PendingRef(&pending), std::move(message)}, kind, entries[0].record.id);
  }
}

void FailureHandler::failGroup(const std::shared_ptr<WatchedGroup>& group, const std::string& cause) {
  if (group->isClosed()) {
    return;
  }
  std::vector<PendingRef> batches = table_.select(
      [&](const PendingBatch& pending) { return pending.group == group && pending.device == DeviceType::Cuda; });
  if (!batches.empty()) {
    fail(*batches.front(), Outcome::Failed, cause);
  }
  if ((batches.empty() || !batches.front()->hasFailed()) && group->failure == FailureKind::None) {
    report({group, {}, failureMessage(*group, {}, nullptr, cause)}, FailureKind::Transport, 0);
  }
}

void FailureHandler::report(Incident incident, FailureKind kind, uint64_t record) {
  WatchedGroup& group = *incident.group;
  group.recorder->noteFailure(kind, record, incident.message);
  Lock lock(mutex_);
  if (FailureKind none = FailureKind::None; group.failure.compare_exchange_strong(none, kind) && incident.pending) {
    std::erase_if(unseen_, [](const PendingRef& pending) { return pending->group->failureSeen.load(); });
    unseen_.push_back(incident.pending);
  }
  if (handlingOf(group, incident.pending) != ErrorHandling::None && !group.isClosed()) {
    group.close(incident.message);
  }
  incidents_.push_back(std::move(incident));
  changed_.notify_all();
}

void FailureHandler::handleNext() {
  Lock lock(mutex_);
  while (incidents_.empty()) {
    lock.wait(changed_);
  }
  Incident incident = incidents_.front();
  lock.unlock();
  respond(incident);
  lock.lock();
  incidents_.pop_front();
  changed_.notify_all();
}

void FailureHandler::respond(Incident& incident) {
  Time since = Clock::now() - timeouts::kAftermath;
  if (incident.pending) {
    Time submitted = incident.pending->clockStart();
    since = incident.pending->outcome() == Outcome::TimedOut ? submitted : std::min(since, submitted);
  }
  ErrorHandling handling = handlingOf(*incident.group, incident.pending);
  std::string verdict = diagnoser_.diagnose(*incident.group, since, /*willAbort=*/handling == ErrorHandling::Abort);
  if (!verdict.empty()) {
    incident.message += "\n  verdict    " + verdict;
  }

  if (handling == ErrorHandling::Exit || handling == ErrorHandling::AbortAndExit) {
    return exitAfter(incident);
  }
  // A CUDA operation is seldom waited on by the host, so an exception alone might never be seen.
  if (!incident.pending || incident.pending->device == DeviceType::Cuda) {
    printLine("frnccl: DistBackendError: " + incident.message);
  }
  if (handling == ErrorHandling::Abort) {
    incident.group->beforeAbort();
    abortGroup(*incident.group, incident.message);
  }
  if (incident.pending) {
    release({incident.pending}, incident.message);
  }
}

void FailureHandler::exitAfter(Incident& incident) {
  WatchedGroup& group = *incident.group;
  exiting_ = true;
  group.close(incident.message);
  printLine("frnccl: DistBackendError: " + incident.message);
  noteEnd(End::AfterFailure, 1, incident.message);
  std::vector<PendingRef> cancelled = cancelPending(nullptr);
  group.beforeAbort();
  diagnoser_.leave(/*takeJobDown=*/true);

  if (incident.pending) {
    cancelled.push_back(incident.pending);
  }
  release(cancelled, incident.message);
  Clock::sleep(timeouts::kRaise);
  if (group.errorHandling == ErrorHandling::AbortAndExit) {
    abortAll(group.communicators());
  }
  exit_();
}

void FailureHandler::exitProcess(const std::string& message) {
  exiting_ = true;
  printLine("frnccl: " + message);
  noteEnd(End::AfterFailure, 1, message);
  diagnoser_.leave(/*takeJobDown=*/false);
  exit_();
}

void FailureHandler::abortGroup(WatchedGroup& group, const std::string& reason) {
  group.close(reason);
  std::vector<PendingRef> cancelled = cancelPending(&group);
  group.recorder->changeGroup(group.uid, [](GroupSlot& slot) { slot.state = GroupState::Aborted; });
  abortAll(group.communicators());
  release(cancelled, reason);
}

std::vector<PendingRef> FailureHandler::cancelPending(const WatchedGroup* group) {
  std::vector<PendingRef> batches = table_.select([&](const PendingBatch& pending) {
    return group ? pending.group.get() == group : pending.device == DeviceType::Cuda;
  });
  std::erase_if(batches, [&](const PendingRef& pending) { return table_.fail(*pending, Outcome::Aborted).empty(); });
  return batches;
}

void FailureHandler::release(const std::vector<PendingRef>& batches, const std::string& error) {
  Lock lock(mutex_);
  errors_.emplace_back(firstLine(error));
  if (errors_.size() > kErrorsKept) {
    errors_.pop_front();
  }
  lock.unlock();
  PendingTable::Callbacks callbacks;
  for (const PendingRef& pending : batches) {
    table_.release(*pending, error, callbacks);
  }
  PendingTable::runElsewhere(std::move(callbacks));
}

bool FailureHandler::isOwnError(std::string_view text) {
  Lock lock(mutex_);
  return std::ranges::any_of(errors_,
                             [&](const std::string& error) { return text.find(error) != std::string_view::npos; });
}

void FailureHandler::awaitIdle() {
  Lock lock(mutex_);
  while (!incidents_.empty()) {
    lock.wait(changed_);
  }
}

std::optional<std::string> FailureHandler::unseenFailure(const WatchedGroup* group) {
  awaitIdle();
  Lock lock(mutex_);
  std::vector<PendingRef> batches = unseen_;
  lock.unlock();
  for (const PendingRef& pending : batches) {
    if (!pending->isFinal() || pending->group->failureSeen || (group && pending->group.get() != group)) {
      continue;
    }
    // With error handling off nothing was aborted, and the operation may have been merely slow.
    bool finishedLate = pending->outcome() == Outcome::TimedOut && !pending->group->isClosed() &&
                        pending->isOnDevice() && pending->completion->hasFinished();
    // A thread that is blocked in it, such as a listener whose peer has finished, is about to get the error itself.
    bool hasWaiter = pending->device == DeviceType::Cpu && table_.wasAwaited(*pending);
    // A rank whose peer aborted the group may follow that peer to later work, and never hear of the failure.
    bool movesOn = pending->group->followedPeer && (group || pending->group->recorder->hasRecovered());
    if (!finishedLate && !hasWaiter && !movesOn) {
      return pending->error();
    }
  }
  return std::nullopt;
}

void FailureHandler::noteNewStart() {
  Lock lock(mutex_);
  std::erase_if(unseen_, [](const PendingRef& pending) { return pending->group->followedPeer.load(); });
}

}  // namespace frnccl
