#pragma once

#include "transport/nccl/communicator.h"
#include "transport/route.h"

namespace frnccl {

// Ends one group's communicators without losing what they have sent, whether the group is destroyed or the process
// exits with status 0.
//
// Only ncclCommDestroy waits for delivery, but it also waits for things that may never come: the end of a CUDA graph,
// the kernels of other communicators and, from NCCL 2.32, the same call on every peer. So a rank that is done also says
// so in the store, and a sender waits for whichever comes first.
//
// Ranks may destroy their groups in different orders. So a sender that has to wait says that too, on its other groups,
// and one that hears this of a receiver postpones its own wait until its last group goes, or the process.
class Teardown : public std::enable_shared_from_this<Teardown> {
 public:
  explicit Teardown(const TransportContext& context);

  // For a communicator that has been created.
  void add(std::shared_ptr<Communicator> communicator);
  // The group's operations have finished. Only the first call does anything.
  void destroyAll() { run(/*exiting=*/false); }
  // The communicators have been aborted. Returns them.
  std::vector<std::shared_ptr<Communicator>> forget();

 private:
  struct Closing;

  static void onExit(int status, void*);
  void run(bool exiting);
  // Returns false if it has given way to a receiver that waits itself, which it does only with `mayPostpone`.
  bool awaitDelivery(const Closing& closing, std::unique_ptr<StoreClient>& store, Time deadline,
                     bool mayPostpone) const;
  static void awaitPostponed();
  // Tells the peers of the group that this rank is in a `state`. Returns the connection, or null if there is none.
  std::unique_ptr<StoreClient> announce(std::string_view state) const;
  std::string keyOf(std::string_view state, int rank) const;

  Runtime& runtime_;
  const std::shared_ptr<WatchedGroup> group_;
  const std::shared_ptr<const std::atomic<Milliseconds>> timeout_;
  const std::function<std::unique_ptr<StoreClient>()> dialStore_;

  std::mutex mutex_;  // A leaf.
  std::vector<std::shared_ptr<Communicator>> communicators_;
};

}  // namespace frnccl
