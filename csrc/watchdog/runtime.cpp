#include "watchdog/runtime.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/interpreter.h"
#include "base/text.h"
#include "base/thread.h"
#include "hardware/probe_client.h"
#include "watchdog/ending.h"
#include "watchdog/signals.h"
#include "watchdog/timeouts.h"

namespace frnccl {
namespace {

// A CPU transfer moves only under wait(), and one that a daemon thread waits in may be a listener.
bool finishesByItself(const PendingBatch& pending) {
  const Record& record = pending.entries[0].record;
  return pending.isOnDevice() ||
         (isCollective(record.kind) && record.phase == Phase::Started && !(record.flags & kAwaited));
}

// Whether the program has lately got a signal that it handles, and its threads were noted before that.
bool hasEnteredHandlerSinceThreads(const Header& header) {
  int64_t threadsNs = observe(header.threadsNs);
  int64_t signalNs = observe(header.signalNs);
  bool isRecent = std::chrono::nanoseconds(wallNs() - signalNs) < timeouts::kGrace;
  bool wasFatal = observe(header.end) == End::Signal && observe(header.endSender) != Sender::Self;
  return threadsNs != 0 && threadsNs < signalNs && isRecent && !wasFatal;
}

Descriptor openRequestPipe(const std::string& path) {
  if (!path.empty() && ::mkfifo(path.c_str(), 0666) != 0 && errno != EEXIST) {
    warn(concat("cannot create ", path, " for TORCH_NCCL_DEBUG_INFO_PIPE_FILE: ", std::strerror(errno)));
  }
  return Descriptor(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

}  // namespace

Runtime::Runtime() : failures(table, worlds, [] { ::_exit(1); }) {}

std::shared_ptr<Recorder> Runtime::openTrace(const RecorderConfig& config) {
  for (const std::shared_ptr<Recorder>& known : recorders()) {
    if (known->continues(config)) {
      known->takeSettings(config);
      return known;
    }
  }
  return std::make_shared<Recorder>(config);
}

std::vector<std::shared_ptr<Recorder>> Runtime::recorders() {
  std::vector<std::shared_ptr<Recorder>> all;
  for (const std::shared_ptr<World>& world : worlds.all()) {
    all.push_back(world->recorder);
  }
  return all;
}

std::shared_ptr<Recorder> Runtime::recorder() {
  Worlds::List all = worlds.all();
  return all.empty() ? nullptr : all.front()->recorder;
}

std::optional<std::string> Runtime::runToContinue(int rank, int worldSize) {
  for (const std::shared_ptr<World>& world : worlds.all()) {
    const RecorderConfig& config = world->recorder->config();
    if (world->openGroups == 0 && config.rank == rank && config.worldSize == worldSize) {
      return config.run;
    }
  }
  return std::nullopt;
}

void Runtime::join(RoundContext context, const WorldOptions& options) {
  std::call_once(started_, [&] { startThreads(); });
  context.evidence = this;
  auto world = std::make_shared<World>(std::move(context));
  // The failure of a side world's peer is no reason to end a job that may be healthy.
  bool isSideWorld = std::ranges::any_of(worlds.all(), [](const auto& other) { return other->openGroups > 0; });
  if (isSideWorld) {
    raiseFlag(world->recorder->trace().header().flags, kSideWorld);
  } else {
    world->followsFailedPeers = options.followsFailedPeers;
    world->requestPipe = openRequestPipe(options.requestPipe);
  }
  worlds.add(std::move(world));
  failures.noteNewStart();
  watchSignals();
}

// All at the start, since a failing job may be unable to start a thread.
void Runtime::startThreads() {
  startLoop("frnccl-monitor", [this] {
    Clock::sleep(timeouts::kTick);
    monitor.tick();
    watchSignals();
    return true;
  });
  startLoop("frnccl-failure", [this] {
    failures.handleNext();
    return true;
  });
  runFirstAtExit();
}

void Runtime::noteHardwareFrom(Descriptor probe) {
  followProbe(std::move(probe), [this](const std::string& reading) {
    for (const std::shared_ptr<Recorder>& each : recorders()) {
      each->setNote("hardware", reading);
    }
  });
}

void Runtime::refresh() {
  refreshHardware();
  poller.refresh();
  std::vector<std::shared_ptr<Recorder>> all = recorders();
  uint64_t completed = 0;
  for (const std::shared_ptr<Recorder>& each : all) {
    table.preservePending(*each);
    completed += each->lastCompleted();
  }
  // A rank that was found stuck, and is then told to stop, goes into its handler. That must not hide the stuck line.
  bool hasMoved = completedAtThreads_.exchange(completed) != completed;
  if (!hasMoved && !all.empty() && hasEnteredHandlerSinceThreads(all.front()->trace().header())) {
    return;
  }
  std::vector<std::string> threads = interpreter().describeThreads();
  for (const std::shared_ptr<Recorder>& each : all) {
    each->noteThreads(threads);
  }
}

void Runtime::setStage(World& world, Stage stage) {
  if (!interpreterExiting_) {
    publish(world.recorder->trace().header().stage, stage);
  }
}

void Runtime::noteGroupOpened(const WatchedGroup& group) {
  if (std::shared_ptr<World> world = worlds.of(group)) {
    ++world->openGroups;
    setStage(*world, Stage::Running);
  }
}

void Runtime::noteGroupDestroying(const WatchedGroup& group) {
  if (std::shared_ptr<World> world = worlds.of(group)) {
    setStage(*world, Stage::Destroying);
  }
}

void Runtime::noteGroupDestroyed(const WatchedGroup& group) {
  std::shared_ptr<World> world = worlds.of(group);
  if (!world) {
    return;
  }
  bool wasLast = --world->openGroups == 0;
  setStage(*world, wasLast ? Stage::Destroyed : Stage::Running);
  if (wasLast) {
    monitor.reportActivity(*world);
    world->agent.agenda().post(Agenda::Task::Rest).wait_for(timeouts::kLeave);
  }
}

void Runtime::drain(const WatchedGroup* group) {
  auto wanted = [&](const PendingBatch& pending) {
    return (!group || pending.group.get() == group) && finishesByItself(pending);
  };
  for (const PendingRef& pending : table.select(wanted)) {
    if (pending->isOnDevice() && !pending->isFinal()) {
      poller.refresh();
    }
    table.awaitFinal(*pending);
  }
}

void Runtime::abortGroup(WatchedGroup& group, const std::string& reason) {
  poller.refresh();
  failures.abortGroup(group, reason);
}

void Runtime::noteInterpreterExit(const std::string& exception, uint32_t flags, bool wantsVerdict) {
  for (const std::shared_ptr<World>& world : worlds.all()) {
    setStage(*world, Stage::Exiting);
    monitor.reportActivity(*world);
  }
  interpreterExiting_ = true;
  if (!exception.empty()) {
    noteUncaughtException(exception, flags);
  }
  // The oldest world is the launcher's. The peers in a side world may be another job's.
  if (Worlds::List all = worlds.all(); wantsVerdict && !all.empty() && all.front()->openGroups > 0) {
    all.front()->agent.agenda().awaitDiagnosis(Clock::now() - timeouts::kAftermath);
  }
  // A store may be written in Python, which no other thread may enter from here on.
  worlds.perform(Agenda::Task::Rest);
}

void Runtime::runFirstAtExit() {
  ::on_exit([](int status, void* runtime) { static_cast<Runtime*>(runtime)->onExit(status); }, this);
}

void Runtime::onExit(int status) {
  if (isInherited() || exited_.exchange(true)) {
    return;
  }
  std::optional<std::string> unseen;
  if (status == 0) {
    // The host may be far ahead of its GPU. Each of these has a deadline.
    drain(nullptr);
    unseen = failures.unseenFailure(nullptr);
  } else if (!failures.isExiting()) {
    poller.refresh();
  }
  if (unseen) {
    std::fflush(nullptr);
    failures.exitProcess("exiting with status 1, because an operation never finished. DistBackendError: " + *unseen);
  }
  noteExitStatus(status);
  auto hasFailed = [](const std::shared_ptr<Recorder>& each) {
    return observe(each->trace().header().failure) != FailureKind::None && !each->hasRecovered();
  };
  worlds.leave(/*takeJobDown=*/status != 0 && std::ranges::any_of(recorders(), hasFailed));
  poller.stop();
  pollUntil([] { return abandonableThreads() == 0; }, after(timeouts::kAbandonedThreads));
}

}  // namespace frnccl
