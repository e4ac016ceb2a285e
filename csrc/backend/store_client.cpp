#include "backend/store_client.h"

#include <poll.h>

#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/file.h"
#include "base/mutex.h"
#include "base/per_process.h"
#include "base/text.h"

namespace frnccl {
namespace {

// Any c10d::Store. Its wait() cannot be interrupted, so this polls: slowly while the job is healthy.
class PollingClient final : public StoreClient {
 public:
  explicit PollingClient(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, std::string_view value) override {
    guarded([&] { store_->set(key, bytesOf(value)); });
  }

  void append(const std::string& key, std::string_view value) override {
    guarded([&] { store_->append(key, bytesOf(value)); });
  }

  std::string claim(const std::string& key, std::string_view value) override {
    std::string held;
    guarded([&] { held = store_->compareSet(key, std::string(), std::string(value)); });
    return held;
  }

  std::vector<std::string> get(std::span<const std::string> keys) override {
    std::vector<std::string> values;
    for (const std::string& key : keys) {
      guarded([&] { values.push_back(store_->get_to_str(key)); });
    }
    return values;
  }

  bool await(const std::string& key, Time deadline, int interrupt) override {
    Milliseconds pause = interrupt >= 0 ? 1s : 20ms;  // Only the wait between rounds can be interrupted.
    bool exists = false;
    while (!awaitDescriptor(interrupt, POLLIN, std::min(deadline, after(pause)))) {
      guarded([&] { exists = store_->check({key}); });
      if (exists || Clock::now() >= deadline) {
        break;
      }
    }
    return exists;
  }

  bool holdsStore() const override { return true; }

 private:
  static std::vector<uint8_t> bytesOf(std::string_view text) { return {text.begin(), text.end()}; }

  template <class Call>
  static void guarded(Call&& call) {
    try {
      call();
    } catch (const std::exception& error) {
      throw StoreLost(std::string(firstLine(error.what())));
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;
};

struct StorePorts {
  Mutex mutex;  // A leaf.
  std::set<uint16_t> ports FRNCCL_GUARDED_BY(mutex);
};

c10::intrusive_ptr<c10d::Store> withoutPrefix(const c10::intrusive_ptr<c10d::Store>& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  return prefixed ? prefixed->getUnderlyingNonPrefixStore() : store;
}

}  // namespace

std::unique_ptr<StoreClient> makeStoreClient(c10::intrusive_ptr<c10d::Store> store, bool encrypted,
                                             Milliseconds timeout) {
  store = withoutPrefix(store);  // Our keys hold the session's token.
  auto* tcp = dynamic_cast<c10d::TCPStore*>(store.get());
  std::unique_ptr<StoreClient> direct =
      tcp && !encrypted ? connectToTcpStore(tcp->getHost(), tcp->getPort(), timeout) : nullptr;
  return direct ? std::move(direct) : std::make_unique<PollingClient>(std::move(store));
}

void rememberStorePort(const c10::intrusive_ptr<c10d::Store>& store) {
  if (auto* tcp = dynamic_cast<c10d::TCPStore*>(withoutPrefix(store).get())) {
    auto& known = PerProcess<StorePorts>::get();
    Lock lock(known.mutex);
    known.ports.insert(tcp->getPort());
  }
}

bool isStorePort(uint16_t port) {
  auto& known = PerProcess<StorePorts>::get();
  Lock lock(known.mutex);
  return known.ports.contains(port);
}

}  // namespace frnccl
