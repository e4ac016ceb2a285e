#include "backend/barrier_vote.h"

#include <unistd.h>

#include <charconv>
#include <set>

#include "base/text.h"
#include "transport/nccl/cuda.h"
#include "transport/store_wait.h"

namespace frnccl {
namespace {

// The results of a vote.
const std::string kOnCpu = "cpu";
const std::string kZeroIsChosen = "zero-is-chosen";
const std::string kZeroIsStray = "zero-is-stray";
const std::string kByRank = "by-rank";

const std::string kNoGpu = "none";

c10::Device gpu(int index) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

// The GPU of a rank that has chosen none. Stock takes the global rank, which is the same where hosts are full.
c10::Device guessGpu(int globalRank) {
  std::string_view local = std::getenv("LOCAL_RANK") ? std::getenv("LOCAL_RANK") : "";
  auto rank = static_cast<unsigned>(globalRank);
  std::from_chars(local.begin(), local.end(), rank);
  return gpu(static_cast<int>(rank % cuda::deviceCount()));
}

// One word, which two ranks have in common if NCCL would refuse them as sharing a GPU.
std::string identify(std::optional<c10::Device> device) {
  if (!device) {
    return kNoGpu;
  }
  char name[256] = "";
  ::gethostname(name, sizeof name - 1);
  const char* posesAs = std::getenv("NCCL_HOSTID");
  return concat(hashText(concat(posesAs ? posesAs : name, "/", cuda::busId(*device))));
}

// `ballots` has three words for each rank: whether it uses CUDA, and its GPU under each reading of GPU 0.
std::string countBallots(const std::string& ballots, int size, bool servesCpu) {
  std::istringstream words(ballots);
  bool anyUsesCuda = false;
  std::set<std::string> ifChosen;
  std::set<std::string> ifStray;
  for (std::string uses, chosen, stray; words >> uses >> chosen >> stray;) {
    anyUsesCuda |= uses == "1";
    ifChosen.insert(chosen);
    ifStray.insert(stray);
  }
  auto fits = [&](const std::set<std::string>& gpus) { return std::ssize(gpus) == size && !gpus.contains(kNoGpu); };
  if (servesCpu && !(anyUsesCuda && (fits(ifChosen) || fits(ifStray)))) {
    return kOnCpu;
  }
  return fits(ifChosen) ? kZeroIsChosen : fits(ifStray) ? kZeroIsStray : kByRank;
}

}  // namespace

BarrierVote::Ballot::Ballot(int globalRank, std::optional<c10::Device> named) {
  if (named || cuda::deviceCount() == 0) {
    ifZeroIsChosen_ = ifZeroIsStray_ = byRank_ = named;
    usesCuda_ = named.has_value();
    return;
  }
  c10::Device guess = guessGpu(globalRank);
  std::vector<c10::Device> likeliest{cuda::runtime().getDevice(), guess};
  for (int index = 1; index < cuda::deviceCount(); ++index) {
    likeliest.push_back(gpu(index));
  }
  auto chosen = std::ranges::find_if(likeliest, [&](c10::Device device) {
    return (device.index() != 0 || device == guess) && cuda::hasContext(device);
  });
  byRank_ = guess;
  bool isClear = chosen != likeliest.end();
  usesCuda_ = isClear || cuda::hasContext(gpu(0));
  ifZeroIsChosen_ = isClear ? *chosen : usesCuda_ ? gpu(0) : guess;
  ifZeroIsStray_ = isClear ? *chosen : guess;
}

c10::Device BarrierVote::Ballot::preferred(bool servesCpu) const {
  return usesCuda_ || !servesCpu ? ifZeroIsChosen_.value_or(c10::kCPU) : c10::kCPU;
}

std::string BarrierVote::key(const char* name, uint64_t round) const {
  return concat("barrier/", round, "/", name);
}

// The first proposal stands.
std::string BarrierVote::propose(const std::string& result) {
  return context_.store->compareSet(key("result", round_), std::string(), result);
}

c10::Device BarrierVote::decide(const Ballot& ballot, bool async, const PendingBatch& pending) {
  c10d::Store& store = *context_.store;
  std::string keys[] = {key("result", round_)};
  if (async && servesCpu_ && !ballot.usesCuda_) {
    propose(kOnCpu);
  } else {
    castAndCount(ballot);
  }
  TORCH_CHECK(awaitKeys(store, keys, context_.group->size(), [&] { return pending.hasFailed(); }),
              "the barrier was given up");
  std::string result = store.get_to_str(keys[0]);
  ++round_;
  outvoted_ = false;
  if (result == kOnCpu) {
    return c10::kCPU;
  }
  choseCuda_ = true;
  TORCH_CHECK(ballot.ifZeroIsChosen_, "the other ranks hold this barrier on their GPUs, and this one has none");
  return *(result == kZeroIsChosen  ? ballot.ifZeroIsChosen_
           : result == kZeroIsStray ? ballot.ifZeroIsStray_
                                    : ballot.byRank_);
}

// The last rank to arrive counts. All have read the result of the round before, so it clears that away too.
void BarrierVote::castAndCount(const Ballot& ballot) {
  c10d::Store& store = *context_.store;
  uint64_t round = round_;
  std::string words =
      concat(ballot.usesCuda_, " ", identify(ballot.ifZeroIsChosen_), " ", identify(ballot.ifZeroIsStray_), " ");
  store.append(key("ballots", round), {words.begin(), words.end()});
  if (int size = context_.group->size(); store.add(key("cast", round), 1) == size) {
    propose(countBallots(store.get_to_str(key("ballots", round)), size, servesCpu_));
    for (const std::string& spent : {key("ballots", round), key("cast", round), key("result", round - 1)}) {
      store.deleteKey(spent);
    }
  }
}

void BarrierVote::noteConnecting(c10::Device device) {
  if (!choseCuda_) {
    const WatchedGroup& group = *context_.group;
    outvoted_ = propose(device == guessGpu(group.ranks[group.rank]) ? kZeroIsStray : kZeroIsChosen) == kOnCpu;
  }
}

}  // namespace frnccl
