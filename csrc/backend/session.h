#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "transport/gloo/mesh.h"
#include "watchdog/runtime.h"

namespace frnccl {

// What frnccl.backend has read from the environment and agreed on with the other ranks.
struct SessionConfig {
  RecorderConfig recorder;
  std::string token;     // The same on all ranks, and new with every init_process_group.
  bool hasCuda = false;  // On the first rank to arrive, so that all decide alike.
  bool exitsOnFailure = true;
  bool pairRoutes = true;
  std::string requestPipe;
  Command helper;
  DiagnosisSettings diagnosis;
  bool storeIsEncrypted = false;
};

// What the groups of one init_process_group share.
class Session {
 public:
  Session(SessionConfig config, c10::intrusive_ptr<c10d::Store> store, GlooFactory glooFactory);

  // For new_group: the members, and how many groups they have made before. torch's name is a count of all groups, on
  // which ranks disagree after a call that only some of them made, such as a split of a subgroup.
  uint64_t makeUid(const std::vector<int>& ranks);
  c10::intrusive_ptr<c10d::Store> storeOf(uint64_t uid) const;

  // For each new timeout of a group. Waits on a group are by design if its timeout is a day or more, and longer than
  // that of the default group, which is the first.
  void noteTimeout(WatchedGroup& group, Milliseconds timeout);

  const SessionConfig config;
  const GlooFactory glooFactory;
  Runtime& runtime;
  const std::shared_ptr<Recorder> recorder;

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
  Mutex mutex_;  // A leaf.
  std::map<uint64_t, uint64_t> incarnations_ FRNCCL_GUARDED_BY(mutex_);
  uint64_t defaultGroup_ FRNCCL_GUARDED_BY(mutex_) = 0;
  Milliseconds defaultTimeout_ FRNCCL_GUARDED_BY(mutex_){0};
};

}  // namespace frnccl
