// The trace file, byte for byte. docs/internals/file-format.md explains each field. Values are never renumbered, and
// their order means nothing: op_traits.h says what each stands for. A test compares every field and value with
// trace/layout.py.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace frnccl {

static_assert(std::endian::native == std::endian::little);

inline constexpr uint64_t kMagic = 0x0A4C43434E524689;  // "\x89FRNCCL\n"
inline constexpr uint32_t kFormatVersion = 2;

enum class Kind : uint8_t {
  AllReduce,
  Broadcast,
  Reduce,
  AllGather,
  AllGatherIntoTensor,
  ReduceScatter,
  ReduceScatterTensor,
  AllToAll,
  AllToAllSingle,
  Gather,
  Scatter,
  Send,
  Recv,
  Barrier,
  MonitoredBarrier,
  Connect,
  Split,
  Destroy,
  RegisterWindow,
  Suspend,
  Resume,
};

enum class DeviceType : uint8_t { Cpu, Cuda };
enum class RouteKind : uint8_t { Group, Pair };
enum class Phase : uint8_t { Connecting, Launching, Queued, Started };
enum class Outcome : uint8_t { Pending, Completed, TimedOut, Failed, Aborted, Captured, Dropped, Rejected };

inline constexpr uint8_t kNone = 255;  // For a record's dtype or reduction.

enum RecordFlag : uint8_t {
  kCoalesced = 1,
  kAsync = 2,
  kAwaited = 4,
  kCreatedCommunicator = 8,
  kUneven = 16,
  kTimed = 32,
  kReplayed = 64,
};
enum DigestFlag : uint8_t {
  kInputDigest = 1,
  kOutputDigest = 2,
  kNanInput = 4,
  kInfInput = 8,
  kNanOutput = 16,
  kInfOutput = 32,
};

struct Record {
  uint64_t id = 0;
  uint64_t group = 0;
  uint64_t seq = 0;
  int64_t createdNs = 0;
  int64_t finishedNs = 0;
  uint64_t signature = 0;
  uint64_t stack = 0;
  uint64_t inputDigest = 0;
  uint64_t outputDigest = 0;
  uint64_t count = 0;
  uint32_t shape = 0;
  uint32_t site = 0;
  uint32_t balance = 0;
  uint32_t startedUs = 0;
  int32_t peer = -1;
  int32_t tag = 0;
  uint16_t member = 0;
  uint16_t members = 1;
  uint16_t part = 0;
  uint16_t parts = 1;
  Kind kind = Kind::AllReduce;
  uint8_t dtype = kNone;
  uint8_t reduction = kNone;
  DeviceType device = DeviceType::Cpu;
  RouteKind route = RouteKind::Group;
  Phase phase = Phase::Launching;
  Outcome outcome = Outcome::Pending;
  uint8_t flags = 0;
  uint8_t digests = 0;
  uint8_t unused = 0;
  uint16_t checksum = 0;
  uint32_t call = 0;
};
static_assert(sizeof(Record) == 128 && offsetof(Record, kind) == 112);

enum class GroupState : uint8_t { Open, Destroying, Destroyed, Aborted };
enum class Connection : uint8_t { NotBegun, Connecting, Ready };
enum GroupFlag : uint8_t { kIdleAllowed = 1 };

struct GroupSlot {
  uint64_t uid = 0;
  uint64_t parent = 0;
  int64_t timeoutMs = 0;
  uint64_t members = 0;
  int32_t first = 0;
  int32_t stride = 0;
  int32_t size = 0;
  int32_t rank = 0;
  uint32_t index = 0;
  GroupState state = GroupState::Open;
  Connection connection[2] = {};
  uint8_t flags = 0;
  uint8_t unused[8] = {};
  char name[64] = {};
  char desc[64] = {};
};
static_assert(sizeof(GroupSlot) == 192 && offsetof(GroupSlot, name) == 64);

enum class ChannelKind : uint8_t { Collectives, Sends, Receives, Splits };

struct ChannelSlot {
  uint64_t group = 0;
  uint64_t issued = 0;
  uint64_t completed = 0;
  uint64_t lastRecord = 0;
  int32_t peer = -1;
  int32_t tag = 0;
  ChannelKind kind = ChannelKind::Collectives;
  DeviceType device = DeviceType::Cpu;
  uint8_t unused[22] = {};
};
static_assert(sizeof(ChannelSlot) == 64);

struct CatalogEntry {
  uint64_t reference;
  uint64_t size;  // Of the payload that follows. The high half is zero.
};

struct StepSlot {
  uint64_t firstRecord = 0;
  int64_t step = 0;
};

enum SectionIndex {
  kGroups,
  kChannels,
  kHeld,
  kRing,
  kSignatures,
  kStacks,
  kMembers,
  kThreads,
  kNotes,
  kSteps,
  kGraphs,
  kDigests,
  kSectionCount,
};

struct Section {
  uint64_t offset;
  uint64_t size;
};

enum HeaderFlag : uint32_t {
  kSnapshot = 1,
  kRecordingOff = 2,
  kAbridged = 4,
  kChecksums = 8,
  kGroupsEvicted = 16,
  kChannelsEvicted = 32,
  kCapturedGraph = 64,
  kEndedByOwnError = 128,
  kSideWorld = 256,
  kIgnoresSigterm = 512,
  kEndedByUnrecordedWait = 1024,
};
enum class Stage : uint32_t { Running, Destroying, Destroyed, Exiting };
enum class End : uint32_t { Unknown, Exit, Exception, Signal, AfterFailure };
enum class Sender : int32_t { Unknown, Launcher, Other, Self };
enum class Observed : uint32_t { Never, Running, Stopped, Gone };
enum class FailureKind : uint32_t { None, Timeout, Transport };

struct Header {
  uint64_t magic;
  uint32_t version;
  uint32_t flags;
  int32_t rank;
  int32_t worldSize;
  int32_t pid;
  int32_t attempt;
  std::array<Section, 8> sections;
  std::array<uint64_t, 3> heads;  // Of the sections from kSignatures on.
  uint64_t lastRecord;
  uint64_t firstUnfinished;
  uint32_t groupsUsed;
  uint32_t channelsUsed;
  int64_t startedNs;
  int64_t heartbeatNs;
  int64_t polledNs;
  int64_t snapshotNs;
  Stage stage;
  End end;
  int32_t endCode;
  Sender endSender;
  int64_t endNs;
  int64_t observedNs;  // These two are written by other processes, and never by the owner.
  Observed observed;
  FailureKind failure;
  int64_t failureNs;
  uint64_t failureRecord;
  uint64_t processStart;
  uint64_t pidSpace;
  uint32_t stallMs;
  uint32_t hashEvery;
  uint32_t ncclVersion;
  uint32_t answeredRound;
  int64_t threadsNs;
  uint32_t threadsSize;
  uint32_t startupMs;
  int64_t signalNs;
  int32_t signal;
  Sender signalSender;
  uint64_t notes;  // The size in the low half, and in the high half how often they were written.
  uint64_t steps;
  char unused1[8];
  char host[128];
  char run[64];
  char job[64];
  char bootId[40];
  char torchVersion[40];
  char frncclVersion[48];
  std::array<Section, 8> moreSections;
  uint64_t graphsHead;
  char unused2[120];
  char endMessage[1024];
  char failureMessage[2048];

  Section& section(size_t index) {
    return index < sections.size() ? sections[index] : moreSections[index - sections.size()];
  }
  uint64_t& head(SectionIndex catalog) { return catalog == kGraphs ? graphsHead : heads[catalog - kSignatures]; }
};
static_assert(sizeof(Header) == 4096 && offsetof(Header, stage) == 240 && offsetof(Header, host) == 384);

}  // namespace frnccl
