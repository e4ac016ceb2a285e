#include "watchdog/monitor.h"

#include <unistd.h>

#include "base/text.h"
#include "base/thread.h"
#include "watchdog/failure_message.h"
#include "watchdog/timeouts.h"

namespace frnccl {
namespace {

bool isConnecting(const PendingBatch& batch) {
  Phase phase = batch.entries[0].record.phase;
  return phase == Phase::Connecting || (phase == Phase::Launching && batch.device == DeviceType::Cuda);
}

bool needsRank(const PendingBatch& batch, int rank) {
  return std::ranges::any_of(batch.entries, [&](const Entry& entry) {
    return isCollective(entry.record.kind) ||
           (isTransfer(entry.record.kind) && batch.group->ranks[entry.record.peer] == rank);
  });
}

Activity activityOf(PendingTable& table, Recorder& recorder) {
  Activity activity;
  std::unordered_map<uint64_t, size_t> headOfLane;
  table.visit([&](const PendingBatch& batch) {
    if (batch.group->recorder.get() != &recorder || batch.clockStart() == kNever) {
      return;
    }
    activity.hasPending = true;
    if (batch.group->isIdleAllowed()) {
      return;
    }
    const Record& first = batch.entries.front().record;
    uint64_t last = batch.entries.back().record.id;
    if (batch.isOnDevice()) {
      auto [head, isFirst] = headOfLane.try_emplace(batch.completion->lane, activity.waits.size());
      if (!isFirst) {
        activity.waits[head->second].lastRecord = last;
        return;
      }
    }
    activity.waits.push_back(
        {first.id, last, batch.clockStart(), first.site ? first.site : first.group, isConnecting(batch)});
  });
  activity.lastRecord = recorder.lastRecord();
  activity.lastCompleted = recorder.lastCompleted();
  activity.failures = table.failures();
  return activity;
}

}  // namespace

void Monitor::tick() {
  Time now = Clock::now();
  if (now - std::exchange(lastTick_, now).value_or(now) > timeouts::kSuspension) {
    judgeFrom_ = now + timeouts::kSuspension;
  }
  Worlds::List worlds = worlds_.all();
  for (const std::shared_ptr<World>& world : worlds) {
    beat(*world, now);
  }
  if (now < judgeFrom_) {
    return;
  }
  judgeDeadlines(now);
  for (const std::shared_ptr<World>& world : worlds) {
    reportActivity(*world);
    failWaitsOnAbortedGroups(*world, now);
    followFailedPeer(*world, now);
  }
}

void Monitor::beat(World& world, Time now) {
  Header& header = world.recorder->trace().header();
  int64_t nowNs = wallNs();
  publish(header.heartbeatNs, nowNs);
  publish(header.polledNs, nowNs - std::chrono::nanoseconds(now - std::min(now, poller_.lastPass())).count());
  table_.preservePending(*world.recorder);
  // A process that cannot reach us through the store asks for our threads by writing to our file.
  if (int64_t observedNs = observe(header.observedNs); std::exchange(world.observedNs, observedNs) < observedNs) {
    startAbandonable("frnccl-threads", [&evidence = evidence_] { evidence.refresh(); });
  }
  if (char bytes[256]; world.requestPipe && ::read(world.requestPipe.get(), bytes, sizeof bytes) > 0) {
    world.agent.agenda().request(Topic::Evidence);
  }
}

void Monitor::judgeDeadlines(Time now) {
  // A batch on a device has timed out only if the poller has looked since its deadline.
  Time polled = std::max(poller_.lastPass(), now - timeouts::kStuckPoller);
  auto hasExpired = [&](const PendingBatch& batch) {
    Time asOf = batch.isOnDevice() ? polled : batch.device == DeviceType::Cpu ? now - timeouts::kGlooHeadStart : now;
    return after(batch.clockStart(), batch.timeout) <= asOf;
  };
  for (const PendingRef& batch : table_.select(hasExpired)) {
    bool awaitsAbort =
        batch->device == DeviceType::Cuda && batch->group->failure != FailureKind::None && batch->group->isClosed();
    if (!awaitsAbort) {
      failures_.fail(*batch, Outcome::TimedOut, timedOutAfter(batch->timeout));
    }
  }
}

void Monitor::reportActivity(World& world) {
  if (world.recorder->isOn()) {
    Lock lock(reporting_);
    Activity activity = activityOf(table_, *world.recorder);
    activity.hasPending |= world.openGroups == 0;  // A program that has finished with its groups is not idle.
    world.agent.agenda().observe(activity, Clock::now());
  }
}

// A rank that comes late to an aborted group would wait out a timeout of its own, while its peers are starting over.
void Monitor::failWaitsOnAbortedGroups(World& world, Time now) {
  std::map<uint64_t, Agenda::PeersAbort> aborted = world.agent.agenda().abortsByPeers();
  if (aborted.empty()) {
    return;
  }
  auto isHopeless = [&](const PendingBatch& batch) {
    auto found = aborted.find(batch.group->uid);
    return found != aborted.end() && batch.device == DeviceType::Cuda && !batch.group->isClosed() &&
           after(batch.clockStart(), timeouts::kAfterPeersAbort) <= now && needsRank(batch, found->second.rank);
  };
  for (const PendingRef& batch : table_.select(isHopeless)) {
    if (!batch->group->isClosed()) {
      batch->group->followedPeer = true;
      failures_.fail(
          *batch, Outcome::Failed,
          concat("cannot finish: rank ", aborted[batch->group->uid].rank, " has aborted the group after a failure"));
    }
  }
}

void Monitor::followFailedPeer(World& world, Time now) {
  std::optional<Agenda::Departure> peer = world.agent.agenda().departure();
  // A rank that has completed later work is going on without that peer, as after shrink_group.
  if (peer && world.followsFailedPeers && world.openGroups > 0 && now >= peer->time + timeouts::kGrace &&
      world.recorder->lastCompleted() <= peer->lastRecord) {
    failures_.exitProcess(concat("ending rank ", world.recorder->trace().header().rank,
                                 ", because the job failed and rank ", peer->rank, " has left it.",
                                 peer->verdict.empty() ? "" : "\n  verdict    ", peer->verdict));
  }
}

}  // namespace frnccl
