#include "transport/work.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/interpreter.h"
#include "base/text.h"
#include "watch/failure_message.h"

namespace frnccl {
namespace {

c10d::OpType opTypeOf(std::span<const Operation> operations) {
  using enum c10d::OpType;
  constexpr c10d::OpType kTypes[] = {ALLREDUCE,
                                     BROADCAST,
                                     REDUCE,
                                     ALLGATHER,
                                     _ALLGATHER_BASE,
                                     REDUCE_SCATTER,
                                     _REDUCE_SCATTER_BASE,
                                     ALLTOALL,
                                     ALLTOALL_BASE,
                                     GATHER,
                                     SCATTER,
                                     SEND,
                                     RECV,
                                     BARRIER,
                                     BARRIER};
  return operations.size() == 1 ? kTypes[static_cast<size_t>(operations[0].kind)] : COALESCED;
}

}  // namespace

Work::Work(Watch& watch, TicketRef ticket, std::span<Operation> operations)
    : c10d::Work(ticket->group->rank, opTypeOf(operations)),
      watch_(watch),
      ticket_(std::move(ticket)),
      seq_(ticket_->entries[0].record.seq) {
  for (const Operation& op : operations) {
    outputs_.append(op.outputs.begin(), op.outputs.end());
  }
}

bool Work::isSuccess() const {
  return !ticket_->hasFailed();
}

std::exception_ptr Work::exception() const {
  return ticket_->hasFailed() ? errorOf(watch_, *ticket_) : nullptr;
}

std::vector<at::Tensor> Work::result() {
  return {outputs_.begin(), outputs_.end()};
}

void Work::abort() {
  ticket_->group->failureSeen = true;
  watch_.abortGroup(*ticket_->group, "group " + ticket_->group->label() + " was aborted by Work.abort()");
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  std::unique_lock lock(mutex_);
  if (futureResult_) {
    return futureResult_;
  }
  auto future = futureResult_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  lock.unlock();
  watch_.ledger.whenFinal(*ticket_, [future, ticket = ticket_] {
    using enum c10d::WorkResult;
    if (ticket->hasFailed()) {
      ticket->group->failureSeen = true;
    }
    c10d::WorkResult result = ticket->outcome() == Outcome::TimedOut ? TIMEOUT
                              : ticket->hasFailed()                  ? COMM_ERROR
                                                                     : SUCCESS;
    future->markCompleted(c10::IValue(static_cast<uint8_t>(result)));
  });
  return future;
}

bool Work::hasFutureResult() const {
  return true;
}

uint64_t Work::getSequencenumber() const {
  return seq_;
}

Milliseconds Work::getTimeout() const {
  return ticket_->timeout;
}

void Work::finishWait() {
  if (torchTracksWork()) {
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
  }
  if (ticket_->hasFailed()) {
    std::rethrow_exception(errorOf(watch_, *ticket_));
  }
}

std::exception_ptr errorOf(Watch& watch, Ticket& ticket) {
  interpreter().withoutGil([&] { watch.ledger.awaitFinal(ticket); });
  ticket.group->failureSeen = true;
  try {
    throwBackendError(ticket.error());
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

void failWith(Watch& watch, Ticket& ticket, std::string_view message) {
  message = message.substr(0, message.find("\nException raised from"));
  auto says = [&](std::string_view words) { return message.find(words) != std::string_view::npos; };
  if (says("Timed out") || says("wait timeout") || says("failed to pass monitoredBarrier")) {
    auto waited = std::chrono::round<std::chrono::duration<int64_t, std::deci>>(Clock::now() - ticket.clockStart());
    watch.responder.fail(ticket, Outcome::TimedOut, concat(timedOutAfter(waited), ": ", message));
  } else {
    watch.responder.fail(ticket, Outcome::Failed, concat("failed: ", message));
  }
}

void throwBackendError(const std::string& message) {
  C10_THROW_ERROR(DistBackendError, message);
}

bool torchTracksWork() {
  return c10d::allow_inflight_collective_as_graph_input();
}

}  // namespace frnccl
