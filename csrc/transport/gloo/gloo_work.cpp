#include "transport/gloo/gloo_work.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "base/text.h"
#include "watchdog/failure_message.h"

namespace frnccl {
namespace {

thread_local bool isInCallback = false;

}  // namespace

GlooProgress::GlooProgress(const TransportContext& context, const Batch& batch)
    : runtime_(context.runtime),
      pending_(batch.pending),
      remaining_(batch.operations.size()),
      rank_(context.group->rank) {
  for (size_t member = 0; context.hashEvery != 0 && member < batch.operations.size(); ++member) {
    const Operation& op = batch.operations[member];
    wantsDigest_.push_back(context.wantsDigest(pending_->entries[member]));
    outputsToDigest_.push_back(wantsDigest_.back() && op.writesOutputs(rank_) ? op.outputs : Tensors());
  }
}

void GlooProgress::digestInputs(const Batch& batch) {
  for (size_t member = 0; member < wantsDigest_.size(); ++member) {
    if (wantsDigest_[member] && batch.operations[member].readsInputs(rank_)) {
      addDigest(member, Side::Input, batch.operations[member].inputs);
    }
  }
}

void GlooProgress::addDigest(size_t member, Side side, at::TensorList tensors) {
  try {
    at::AutoDispatchBelowADInplaceOrView noAutograd;
    Digest digest = digestOnHost(tensors);
    int64_t bytes = countBytes(tensors);
    runtime_.table.amend(*pending_, [&](Record& record, size_t position) {
      if (position == member) {
        noteDigest(record, side, digest, bytes);
      }
    });
  } catch (const std::exception& error) {
    warnOfDigestFault(error);
  }
}

void GlooProgress::follow(GlooSteps steps, size_t first, size_t end, std::shared_ptr<std::atomic<int>> inFlight) {
  struct Shared {
    std::atomic<size_t> unfinished;
    std::function<void()> epilogue;
  };
  auto shared = std::make_shared<Shared>(steps.works.size(), std::move(steps.epilogue));
  for (const c10::intrusive_ptr<c10d::Work>& work : steps.works) {
    ++*inFlight;
    work->getFuture()->addCallback(
        [self = shared_from_this(), shared, first, end, inFlight](c10::ivalue::Future& future) {
          --*inFlight;
          if (future.hasError()) {
            return self->fail(future.tryRetrieveErrorMessage());
          }
          if (--shared->unfinished > 0) {
            return;
          }
          try {
            if (shared->epilogue) {
              at::AutoDispatchBelowADInplaceOrView noAutograd;
              // If Gloo has finished already, this is the program's thread, whose dispatch modes would see our copies.
              c10::impl::ExcludeDispatchKeyGuard noModes(c10::python_ks);
              shared->epilogue();
            }
          } catch (const std::exception& error) {
            return self->fail(error.what());
          }
          for (size_t member = first; member < end; ++member) {
            self->complete(member);
          }
        });
  }
}

void GlooProgress::complete(size_t member, int source) {
  if (member < outputsToDigest_.size() && !outputsToDigest_[member].empty()) {
    addDigest(member, Side::Output, std::exchange(outputsToDigest_[member], {}));
  }
  runtime_.table.completeMember(*pending_, member, source);
  if (--remaining_ == 0) {
    runtime_.table.finish(*pending_, Outcome::Completed);
  }
}

void GlooProgress::drop(size_t member) {
  runtime_.table.amend(*pending_, [&](Record& record, size_t position) {
    record.outcome = position == member ? Outcome::Dropped : record.outcome;
  });
  if (--remaining_ == 0) {
    runtime_.table.finish(*pending_, Outcome::Dropped);
  }
}

void GlooProgress::fail(const std::string& glooMessage) {
  failWith(runtime_, *pending_, glooMessage);
}

GlooWork::GlooWork(Runtime& runtime, Batch& batch, std::shared_ptr<GlooProgress> progress,
                   std::vector<GlooTransfer> transfers)
    : Work(runtime, batch.pending, batch.operations),
      progress_(std::move(progress)),
      hasTransfers_(!transfers.empty()),
      source_(static_cast<int>(batch.operations[0].peer)),
      transfers_(std::move(transfers)) {}

GlooWork::~GlooWork() {
  for (const GlooTransfer& transfer : transfers_) {
    if (!runtime_.isInherited()) {
      progress_->drop(transfer.member);
    }
  }
}

bool GlooWork::isCompleted() {
  return pending_->isFinal();
}

bool GlooWork::wait(Milliseconds timeout) {
  Time patience = timeout > 0ms ? after(timeout) : kNever;
  if (!pending_->isFinal()) {
    Time deadline = runtime_.table.noteAwaited(*pending_, timeout);
    if (hasTransfers_) {
      waitForTransfers(std::min(deadline, patience));
    }
  }
  // As with Gloo, a collective outlives a wait that gave up on it, and can be waited for again.
  if (!runtime_.table.awaitFinal(*pending_, patience) && pending_->outcome() == Outcome::Pending) {
    throwBackendError(concat("wait() ", timedOutAfter(timeout), " on group ", pending_->group->label(),
                             ". Operation timed out! It is still running."));
  }
  finishWait();
  waitForCallbacks();
  return true;
}

// With Gloo, a wait() that returns has come after the future and its callbacks.
void GlooWork::waitForCallbacks() {
  std::unique_lock lock(mutex_);
  std::shared_future<void> ran = callbacksRan_;
  lock.unlock();
  if (ran.valid() && !isInCallback) {
    ran.wait();
  }
}

void GlooWork::waitForTransfers(Time deadline) {
  std::unique_lock lock(mutex_);
  std::vector<GlooTransfer> transfers = std::exchange(transfers_, {});
  lock.unlock();
  for (const GlooTransfer& transfer : transfers) {
    try {
      // Gloo takes zero for "no timeout", and overflows on centuries.
      auto left = std::clamp<Milliseconds>(std::chrono::ceil<Milliseconds>(deadline - Clock::now()), 1ms, 24h * 3650);
      transfer.work->wait(left);
    } catch (const std::exception& error) {
      return progress_->fail(error.what());
    }
    if (transfer.anySource) {
      source_ = transfer.work->sourceRank();
    }
    progress_->complete(transfer.member, transfer.anySource ? source_.load() : -1);
  }
}

int GlooWork::sourceRank() const {
  return source_;
}

c10::intrusive_ptr<c10::ivalue::Future> GlooWork::getFuture() {
  TORCH_CHECK(!hasTransfers_, "a CPU send or receive has no future, because it finishes only inside wait()");
  std::unique_lock lock(mutex_);
  if (future_) {
    return future_;
  }
  auto future = future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  auto ran = std::make_shared<std::promise<void>>();
  callbacksRan_ = ran->get_future();
  lock.unlock();
  runtime_.table.whenFinal(*pending_, [future, ran, &runtime = runtime_, pending = pending_, outputs = result()] {
    bool wasInCallback = std::exchange(isInCallback, true);
    pending->hasFailed() ? future->setError(errorOf(runtime, *pending)) : future->markCompleted(c10::IValue(outputs));
    isInCallback = wasInCallback;
    ran->set_value();
  });
  return future;
}

}  // namespace frnccl
