#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/clock.h"

namespace frnccl {

// The store in which a Gloo group that connects in the background finds its ranks' addresses. Its waits leave the
// job's store free for other threads and can be cancelled, and it answers from memory what it has been told.
class MeshStore final : public c10d::PrefixStore {
 public:
  using Bytes = std::vector<uint8_t>;
  static constexpr int64_t kAddressSize = 512;

  MeshStore(std::string prefix, c10::intrusive_ptr<c10d::Store> store, int ranks)
      : PrefixStore(std::move(prefix), std::move(store)), ranks_(ranks) {}

  // What Gloo has set on this rank, as kAddressSize bytes for the other ranks' learn().
  Bytes ownAddress();
  void learn(const uint8_t* address);
  void cancel() { cancelled_ = true; }
  // The ranks whose address Gloo has asked for, which it does when it connects to them.
  std::vector<int> contacted();

  c10::intrusive_ptr<c10d::Store> clone() override;
  void set(const std::string& key, const Bytes& value) override;
  Bytes get(const std::string& key) override;
  std::vector<Bytes> multiGet(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys, const Milliseconds& timeout) override;

 private:
  std::optional<Bytes> recall(const std::string& key);

  const int ranks_;
  std::atomic<bool> cancelled_{false};
  std::mutex mutex_;  // A leaf.
  std::map<std::string, Bytes> known_;
  std::string ownKey_;
  std::vector<int> contacted_;
};

}  // namespace frnccl
