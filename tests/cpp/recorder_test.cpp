#include <signal.h>
#include <sys/wait.h>

#include <random>
#include <thread>

#include "base/thread.h"
#include "recording.h"

namespace frnccl::test {
namespace {

void run(Recorder& recorder, uint64_t group, uint64_t first, uint64_t last, const Stack* stack = nullptr) {
  for (uint64_t seq = first; seq <= last; ++seq) {
    Entry entry = commitOne(recorder, group, seq, stack);
    complete(recorder, entry);
  }
}

TEST(aWrappedRingHoldsTheNewestRecordsInOrder) {
  Recorder recorder(configFor("", 7));
  run(recorder, 1, 1, 100);
  auto snapshot = snapshotOf(recorder.trace());
  std::span<Record> ring = snapshot->section<Record>(kRing);
  CHECK(ring.size() == 7);
  for (size_t i = 0; i < ring.size(); ++i) {
    CHECK(ring[i].id == 94 + i && ring[i].outcome == Outcome::Completed);
    CHECK(isWhole(ring[i]) && hasItsSignature(*snapshot, ring[i]));
  }
}

TEST(aLateUpdateLeavesTheSlotsNewRecordAlone) {
  Recorder recorder(configFor("", 4));
  Entry old = commitOne(recorder, 1, 1);
  for (uint64_t seq = 1; seq <= 4; ++seq) {
    commitOne(recorder, 2, seq);
  }
  complete(recorder, old);
  for (const Record& record : recorder.trace().section<Record>(kRing)) {
    CHECK(record.group == 2 && record.outcome == Outcome::Pending);
  }
  CHECK(recorder.trace().section<ChannelSlot>(kChannels)[0].completed == 1);
}

TEST(aPendingRecordIsHeldPastTheRingUntilItCompletes) {
  Recorder recorder(configFor("", 4));
  Entry stuck = commitOne(recorder, 1, 1);
  run(recorder, 2, 1, 50);
  CHECK(recorder.hasWrappedPast(stuck.record.id));
  recorder.hold(stuck);
  auto snapshot = snapshotOf(recorder.trace());
  CHECK(snapshot->section<Record>(kHeld).size() == 1);
  CHECK(hasItsSignature(*snapshot, snapshot->section<Record>(kHeld)[0]));
  complete(recorder, stuck);
  CHECK(snapshotOf(recorder.trace())->section<Record>(kHeld).empty());
}

TEST(everyRecordKeepsItsSignatureAndStackWhileCatalogsWrap) {
  Recorder recorder(configFor("", 2048));
  const Frame frames[] = {{"train.py", "step", 24}};
  Stack stack(1, "main", frames);
  run(recorder, 1, 1, 40'000, &stack);
  CHECK(recorder.trace().header().heads[0] > 3 * recorder.trace().section<char>(kSignatures).size());
  for (const Record& record : recorder.trace().section<Record>(kRing)) {
    CHECK(hasItsSignature(recorder.trace(), record));
    CHECK(Catalog(recorder.trace(), kStacks).read(record.stack) == stack.json);
  }
}

TEST(aCatalogReturnsAnEntryWholeOrNotAtAll) {
  auto trace = TraceFile::create("", 1);
  Catalog catalog(*trace, kMembers);
  size_t room = trace->section<char>(kMembers).size();
  CHECK(catalog.append(std::string(room, 'x')) == 0);
  std::mt19937 random(1);
  std::vector<std::pair<uint64_t, std::string>> written;
  for (int i = 0; i < 400; ++i) {
    std::string payload(random() % (room / 16), static_cast<char>(i));
    written.emplace_back(catalog.append(payload), payload);
    CHECK(catalog.read(written.back().first) == payload);
    const auto& [reference, old] = written[random() % written.size()];
    CHECK(catalog.read(reference).value_or(old) == old);
    CHECK(!catalog.read(random() | uint64_t{1} << 40));
  }
  CHECK(!catalog.read(written[0].first));
}

TEST(aFullChannelTableReusesOnlyIdleSlots) {
  Recorder recorder(configFor("", 16));
  commitOne(recorder, 1, 5);
  std::span<ChannelSlot> channels = recorder.trace().section<ChannelSlot>(kChannels);
  for (uint64_t group = 2; group < channels.size() + 10; ++group) {
    run(recorder, group, 1, 1);
  }
  CHECK(channels[0].group == 1 && channels[0].issued == 5 && channels[0].completed == 0);
  CHECK(std::ranges::count(channels, channels.size() + 9, &ChannelSlot::group) == 1);
}

TEST(aFullGroupTableReusesOnlyDestroyedSlots) {
  Recorder recorder(configFor("", 16));
  std::span<GroupSlot> groups = recorder.trace().section<GroupSlot>(kGroups);
  const int ranks[] = {0, 2, 4};
  for (uint64_t uid = 1; uid <= groups.size() + 1; ++uid) {
    recorder.addGroup({.uid = uid}, ranks);
  }
  CHECK(groups.back().uid == groups.size() && groups.back().stride == 2);
  recorder.changeGroup(7, [](GroupSlot& slot) { slot.state = GroupState::Destroyed; });
  recorder.addGroup({.uid = 9999}, ranks);
  CHECK(groups[6].uid == 9999 && groups[6].state == GroupState::Open);
}

TEST(anAbridgedSnapshotKeepsTheOldestUnfinishedRecord) {
  Recorder recorder(configFor("", 1000));
  commitOne(recorder, 1, 1);
  run(recorder, 2, 1, 900);
  auto snapshot = snapshotOf(recorder.trace(), {.records = 10, .catalogBytes = 256});
  std::span<Record> ring = snapshot->section<Record>(kRing);
  CHECK(ring.size() == 11 && ring[0].id == 1 && hasItsSignature(*snapshot, ring[0]));
  CHECK(snapshot->header().flags & kAbridged);
}

TEST(anExistingFileIsNeverOverwritten) {
  TemporaryFolder folder;
  replaceFile(folder / "trace", "an earlier run");
  Recorder recorder(configFor(folder / "trace", 8));
  run(recorder, 1, 1, 3);
  CHECK(recorder.keptAt().empty() && recorder.trace().header().lastRecord == 3);
  CHECK(readFile(folder / "trace") == "an earlier run");
}

TEST(aDamagedFileIsNotOpened) {
  TemporaryFolder folder;
  Recorder recorder(configFor("", 8));
  run(recorder, 1, 1, 3);
  std::string whole = takeSnapshot(recorder.trace());
  for (size_t size : {size_t{0}, sizeof(Header) - 1, whole.size() - 8}) {
    replaceFile(folder / "cut", whole.substr(0, size));
    CHECK(!TraceFile::open(folder / "cut"));
  }
}

TEST(snapshotsDuringTrafficHoldOnlyWholeRecords) {
  constexpr uint64_t kWriters = 3;
  Recorder recorder(configFor("", 64));
  std::atomic<bool> enough{false};
  std::vector<std::jthread> writers;
  for (uint64_t group = 1; group <= kWriters; ++group) {
    writers.emplace_back([&, group] {
      const Frame frames[] = {{"train.py", "step", static_cast<int>(group)}};
      Stack stack(group, "writer", frames);
      for (uint64_t seq = 1; !enough; ++seq) {
        run(recorder, group, seq, seq, &stack);
        if (seq % 64 == 0) {
          recorder.noteThreads(std::vector{stack.json});
        }
      }
    });
  }
  for (uint64_t seen = 0; seen < 5'000 || observe(recorder.trace().header().lastRecord) < 20'000;) {
    auto snapshot = snapshotOf(recorder.trace());
    uint64_t previous = 0;
    for (const Record& record : snapshot->section<Record>(kRing)) {
      CHECK(record.id > std::exchange(previous, record.id) && isWhole(record));
      CHECK(record.signature == 0 || hasItsSignature(*snapshot, record));
      ++seen;
    }
  }
  enough = true;
}

TEST(aKillLosesNoCommittedRecordAndTearsNone) {
  constexpr uint64_t kCapacity = 32;
  std::mt19937 random(2);
  for (int kill = 0; kill < 40; ++kill) {
    TemporaryFolder folder;
    pid_t child = ::fork();
    if (child == 0) {
      Recorder recorder(configFor(folder / "trace", kCapacity));
      run(recorder, 1, 1, UINT64_MAX);
    }
    std::unique_ptr<TraceFile> trace;
    CHECK(pollUntil([&] { return (trace = TraceFile::open(folder / "trace")) != nullptr; }, after(60s)));
    uint64_t committed = kCapacity + random() % 500;
    CHECK(pollUntil([&] { return observe(trace->header().lastRecord) >= committed; }, after(60s)));
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);

    // Only the oldest slot may have been cleared, for the record that was being written.
    std::span<Record> ring = trace->section<Record>(kRing);
    uint64_t last = trace->header().lastRecord;
    for (uint64_t id = last - kCapacity + 2; id <= last; ++id) {
      CHECK(ring[(id - 1) % kCapacity].id == id);
    }
    for (const Record& record : ring) {
      CHECK(record.id == 0 || (isWhole(record) && hasItsSignature(*trace, record)));
    }
  }
}

}  // namespace
}  // namespace frnccl::test

int main() {
  return frnccl::test::runAll();
}
