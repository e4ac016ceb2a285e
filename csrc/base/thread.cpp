#include "base/thread.h"

#include <pthread.h>

#include <atomic>
#include <csignal>

#include "base/text.h"

namespace frnccl {
namespace {

std::atomic<int> runningAbandonable{0};
[[maybe_unused]] const int kResetInChild = pthread_atfork(nullptr, nullptr, [] { runningAbandonable = 0; });

// A new thread inherits the mask. Faults stay unblocked, or they would kill with no handler run.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_;
};

}  // namespace

void startThread(const char* name, std::function<void()> body) {
  SignalsBlocked blocked;
  std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    try {
      body();
    } catch (const std::exception& error) {
      warn(concat("thread ", name, " stopped: ", error.what()));
    }
  }).detach();
}

std::future<void> startAbandonable(const char* name, std::function<void()> body) {
  auto done = std::make_shared<std::promise<void>>();
  std::future<void> future = done->get_future();
  ++runningAbandonable;
  startThread(name, [done, body = std::move(body)]() mutable {
    std::exception_ptr error;
    try {
      body();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    body = nullptr;  // What it captured is gone by the time the caller goes on.
    --runningAbandonable;
    error ? done->set_exception(error) : done->set_value();
  });
  return future;
}

int abandonableThreads() {
  return runningAbandonable;
}

}  // namespace frnccl
