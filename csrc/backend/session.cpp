#include "backend/session.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend/store_client.h"
#include "base/text.h"
#include "diagnosis/timeouts.h"

namespace frnccl {

Session::Session(SessionConfig given, c10::intrusive_ptr<c10d::Store> store, GlooFactory glooFactory)
    : config(std::move(given)),
      glooFactory(glooFactory),
      runtime(Runtime::get()),
      recorder(runtime.openTrace(config.recorder)),
      store_(std::move(store)) {
  rememberStorePort(store_);
  int worldSize = config.recorder.worldSize;
  runtime.join({.rank = config.recorder.rank,
                .worldSize = worldSize,
                .keyPrefix = concat("/frnccl/", config.token, "/"),
                .settings = config.diagnosis,
                .recorder = recorder,
                .store = makeStoreClient(store_, config.storeIsEncrypted, timeouts::storeRequest(worldSize)),
                .helper = makeHelper(config.helper)},
               {.followsFailedPeers = config.exitsOnFailure, .requestPipe = config.requestPipe});
}

uint64_t Session::makeUid(const std::vector<int>& ranks) {
  uint64_t uid = hashText(config.token);
  for (int rank : ranks) {
    uid = hashCombine(uid, rank);
  }
  Lock lock(mutex_);
  return hashCombine(uid, incarnations_[uid]++) | 1;
}

c10::intrusive_ptr<c10d::Store> Session::storeOf(uint64_t uid) const {
  return c10::make_intrusive<c10d::PrefixStore>(concat("frnccl/", uid), store_);
}

void Session::noteTimeout(WatchedGroup& group, Milliseconds timeout) {
  Lock lock(mutex_);
  if (defaultGroup_ == 0 || defaultGroup_ == group.uid) {
    defaultGroup_ = group.uid;
    defaultTimeout_ = timeout;
  }
  bool isByDesign = timeout >= 24h && timeout > defaultTimeout_;
  lock.unlock();
  if (isByDesign) {
    group.allowIdle();
  }
}

}  // namespace frnccl
