#pragma once

#include "transport/route.h"

namespace frnccl {

// Decides, alike on all ranks of a group that has no communicator yet, where a barrier meets.
//
// Stock's barrier runs on NCCL, and programs rely on the communicator that it leaves behind. But a job that never uses
// its GPUs must get no CUDA context. So the ranks vote through the store: NCCL if any of them has used CUDA and each
// can have a GPU to itself, and otherwise the CPU.
class BarrierVote {
 public:
  BarrierVote(TransportContext context, bool servesCpu) : context_(std::move(context)), servesCpu_(servesCpu) {}

  // One rank's part in one vote. `named` is a GPU that the caller asked for.
  class Ballot {
   public:
    Ballot(int globalRank, std::optional<c10::Device> named);

    // The likely result, for the record of the wait.
    c10::Device preferred(bool servesCpu) const;

   private:
    friend class BarrierVote;

    // torch makes a context on GPU 0 for a process that has chosen no GPU, so one there may or may not be a choice.
    std::optional<c10::Device> ifZeroIsChosen_;
    std::optional<c10::Device> ifZeroIsStray_;
    std::optional<c10::Device> byRank_;  // As stock chooses, for a group that has no CPU side to fall back on.
    bool usesCuda_ = false;
  };

  // Waits for every rank, or until `pending` fails, and then throws. An asynchronous barrier on a rank that has not
  // used CUDA must not block, and so settles the vote for the CPU unless it is settled.
  c10::Device decide(const Ballot& ballot, bool async, const PendingBatch& pending);

  // This rank is creating the group's communicator for another operation. Ranks that are in a barrier must join it, as
  // they would on stock.
  void noteConnecting(c10::Device device);

  // Whether the other ranks have gone to the CPU for the next barrier, though this one now has a communicator.
  bool isOutvoted() const { return outvoted_; }

 private:
  std::string key(const char* name, uint64_t round) const;
  std::string propose(const std::string& result);
  void castAndCount(const Ballot& ballot);

  const TransportContext context_;
  const bool servesCpu_;
  std::atomic<uint64_t> round_{0};
  std::atomic<bool> outvoted_{false};
  std::atomic<bool> choseCuda_{false};
};

}  // namespace frnccl
