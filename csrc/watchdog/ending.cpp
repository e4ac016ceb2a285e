#include "watchdog/ending.h"

#include <unistd.h>

#include "base/thread.h"
#include "watchdog/timeouts.h"
#include "watchdog/worlds.h"

namespace frnccl {
namespace {

// A signal handler can take no lock, so it has a list of its own. The worlds beyond it record no end.
std::array<std::atomic<World*>, 64> tracked{};
std::atomic<int> readers{0};

[[maybe_unused]] const int kForgetInChild = pthread_atfork(nullptr, nullptr, [] {
  std::ranges::fill(tracked, nullptr);
  readers = 0;
});

template <class Visit>
void forEachWorld(Visit&& visit) {
  ++readers;
  for (std::atomic<World*>& slot : tracked) {
    // A child made by a bare clone() or vfork() runs no fork handler, and shares the mappings.
    if (World* world = slot; world && world->recorder->trace().header().pid == ::getpid()) {
      visit(*world, world->recorder->trace().header());
    }
  }
  --readers;
}

}  // namespace

void trackEnding(World& world) {
  for (std::atomic<World*>& slot : tracked) {
    if (World* none = nullptr; slot.compare_exchange_strong(none, &world)) {
      return;
    }
  }
}

void stopTrackingEnding(World& world) {
  for (std::atomic<World*>& slot : tracked) {
    World* ours = &world;
    slot.compare_exchange_strong(ours, nullptr);
  }
  pollUntil([] { return readers == 0; });
}

void noteEnd(End end, int code, std::string_view message, Sender sender) {
  forEachWorld([&](World&, Header& header) {
    if (int64_t none = 0; std::atomic_ref(header.endNs).compare_exchange_strong(none, wallNs())) {
      publishText(header.endMessage, message);
      publish(header.endCode, code);
      publish(header.endSender, sender);
      publish(header.end, end);
    }
  });
}

void noteUncaughtException(std::string_view message, uint32_t flags) {
  forEachWorld([&](World&, Header& header) { raiseFlag(header.flags, flags); });
  noteEnd(End::Exception, 1, message);
}

void noteExitStatus(int status) {
  forEachWorld([&](World&, Header& header) {
    if (observe(header.end) == End::Exception) {
      publish(header.endCode, status);
      if (status == 0) {
        publish(header.end, End::Exit);
        publishText(header.endMessage, "");
      }
    }
  });
  noteEnd(End::Exit, status, "");
}

void noteStopSignal(int number, Sender sender, bool isFatal) {
  int64_t nowNs = wallNs();
  forEachWorld([&](World& world, Header& header) {
    bool isNewRequest = nowNs - observe(header.signalNs) > std::chrono::nanoseconds(timeouts::kGrace).count();
    if (isNewRequest) {
      publish(header.signal, number);
      publish(header.signalSender, sender);
      publish(header.signalNs, nowNs);
    }
    if (isNewRequest || isFatal) {
      world.agent.agenda().noteSignal(isFatal);
    }
  });
  Time deadline = after(timeouts::kLeaveOnSignal);
  forEachWorld(
      [&](World& world, Header&) { pollUntil([&] { return !isFatal || world.agent.hasLeft(); }, deadline, 10ms); });
}

void noteSigtermIgnored() {
  forEachWorld([](World&, Header& header) { raiseFlag(header.flags, kIgnoresSigterm); });
}

}  // namespace frnccl
