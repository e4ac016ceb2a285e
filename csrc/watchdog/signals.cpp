#include "watchdog/signals.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <utility>

#include "base/mutex.h"
#include "base/per_process.h"
#include "watchdog/ending.h"

namespace frnccl {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

// If the program leaves one of these at its default, we note the end that it brings.
constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
constexpr int kStops[] = {SIGTERM, SIGHUP, SIGQUIT, SIGINT};
// Schedulers announce preemption by these. They are noted only if the program handles them.
constexpr int kWarnings[] = {SIGUSR1, SIGUSR2};

// Whether the kernel called `handler`, and so has filled in its `info`. A later handler may also call it, as the one
// that it found in place.
bool isInstalled(int number, Handler handler) {
  struct sigaction current;
  return ::sigaction(number, nullptr, &current) == 0 && current.sa_sigaction == handler &&
         (current.sa_flags & SA_SIGINFO);
}

Sender senderOf(const siginfo_t* info) {
  if (!info || info->si_code > 0) {
    return Sender::Unknown;
  }
  return info->si_pid == ::getpid() ? Sender::Self : info->si_pid == ::getppid() ? Sender::Launcher : Sender::Other;
}

// Stands in for the default action, which is to end the process.
void onUnhandled(int number, siginfo_t* info, void*) {
  struct sigaction current;
  ::sigaction(number, nullptr, &current);
  bool isStop = std::ranges::count(kStops, number) > 0;
  if (isStop && current.sa_sigaction != onUnhandled) {
    return;  // A later handler is chaining to what it took for the program's. It would not have called the default.
  }
  Sender sender = senderOf(isInstalled(number, onUnhandled) ? info : nullptr);
  noteEnd(End::Signal, number, "", sender);
  if (isStop) {
    noteStopSignal(number, sender, /*isFatal=*/true);
  }
  std::signal(number, SIG_DFL);
  ::raise(number);
}

// Each handler of the program gets a wrapper of its own, which for ever calls that one handler. So code that saves the
// wrapper, to chain to it or to put it back later, gets just what it would have got from the handler.
constexpr size_t kWrappers = 16;
std::array<struct sigaction, kWrappers> wrapped;  // Written once, before its wrapper is installed.

template <size_t index>
void onHandled(int number, siginfo_t* info, void* context) {
  if (int savedErrno = errno; isInstalled(number, onHandled<index>)) {
    noteStopSignal(number, senderOf(info), /*isFatal=*/false);
    errno = savedErrno;
  }
  const struct sigaction& theirs = wrapped[index];
  theirs.sa_flags& SA_SIGINFO ? theirs.sa_sigaction(number, info, context) : theirs.sa_handler(number);
}

constexpr auto kOnHandled = []<size_t... index>(std::index_sequence<index...>) {
  return std::array<Handler, kWrappers>{onHandled<index>...};
}(std::make_index_sequence<kWrappers>());

class Installer {
 public:
  void watch(int number, bool ifDefault, bool ifHandled) {
    Lock lock(mutex_);
    struct sigaction theirs;
    if (::sigaction(number, nullptr, &theirs) != 0 || theirs.sa_sigaction == onUnhandled ||
        std::ranges::count(kOnHandled, theirs.sa_sigaction) > 0) {
      return;
    }
    if (theirs.sa_handler == SIG_IGN) {
      if (number == SIGTERM) {
        noteSigtermIgnored();
      }
      return;
    }
    struct sigaction ours = theirs;
    if (theirs.sa_handler == SIG_DFL) {
      // The kernel drops process 1's signals unless it handles them, so a handler would change their effect.
      ours.sa_sigaction = ifDefault && ::getpid() != 1 ? onUnhandled : nullptr;
      ours.sa_flags = SA_ONSTACK | SA_RESTART;
    } else {
      ours.sa_sigaction = ifHandled ? wrapperOf(theirs) : nullptr;
    }
    ours.sa_flags |= SA_SIGINFO;
    struct sigaction replaced;
    if (ours.sa_sigaction && ::sigaction(number, &ours, &replaced) == 0 &&
        (replaced.sa_handler != theirs.sa_handler || replaced.sa_flags != theirs.sa_flags)) {
      ::sigaction(number, &replaced, nullptr);  // The program has just set another, which stands until the next call.
    }
  }

 private:
  // Null once all wrappers are taken.
  static Handler wrapperOf(const struct sigaction& theirs) {
    for (size_t index = 0; index < kWrappers; ++index) {
      if (!wrapped[index].sa_handler) {
        wrapped[index] = theirs;
      }
      if (wrapped[index].sa_handler == theirs.sa_handler) {
        return kOnHandled[index];
      }
    }
    return nullptr;
  }

  Mutex mutex_;  // A leaf.
};

}  // namespace

void watchSignals() {
  Installer& installer = PerProcess<Installer>::get();
  for (int number : kFaults) {
    installer.watch(number, /*ifDefault=*/true, /*ifHandled=*/false);
  }
  for (int number : kStops) {
    installer.watch(number, /*ifDefault=*/true, /*ifHandled=*/true);
  }
  for (int number : kWarnings) {
    installer.watch(number, /*ifDefault=*/false, /*ifHandled=*/true);
  }
}

}  // namespace frnccl
