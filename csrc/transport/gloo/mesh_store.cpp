#include "transport/gloo/mesh_store.h"

#include <cstring>

#include "base/text.h"
#include "transport/store_wait.h"

namespace frnccl {
namespace {

struct PackedAddress {
  uint16_t keySize = 0;  // 0 if it did not fit, and must be read from the job's store.
  uint16_t valueSize = 0;
  uint8_t bytes[MeshStore::kAddressSize - 4] = {};
};

}  // namespace

MeshStore::Bytes MeshStore::ownAddress() {
  std::lock_guard lock(mutex_);
  const Bytes& value = known_[ownKey_];
  PackedAddress packed;
  if (ownKey_.size() + value.size() <= sizeof packed.bytes) {
    packed.keySize = static_cast<uint16_t>(ownKey_.size());
    packed.valueSize = static_cast<uint16_t>(value.size());
    std::ranges::copy(value, std::ranges::copy(ownKey_, packed.bytes).out);
  }
  const auto* start = reinterpret_cast<const uint8_t*>(&packed);
  return {start, start + sizeof packed};
}

void MeshStore::learn(const uint8_t* address) {
  PackedAddress packed;
  std::memcpy(&packed, address, sizeof packed);
  if (packed.keySize != 0 && packed.keySize + packed.valueSize <= std::ssize(packed.bytes)) {
    uint8_t* value = packed.bytes + packed.keySize;
    std::lock_guard lock(mutex_);
    known_.try_emplace(std::string(packed.bytes, value), value, value + packed.valueSize);
  }
}

std::vector<int> MeshStore::contacted() {
  std::lock_guard lock(mutex_);
  return contacted_;
}

std::optional<MeshStore::Bytes> MeshStore::recall(const std::string& key) {
  std::lock_guard lock(mutex_);
  auto found = known_.find(key);
  return found == known_.end() ? std::nullopt : std::optional(found->second);
}

// A clone is wanted for waits that block nobody else, as ours do not.
c10::intrusive_ptr<c10d::Store> MeshStore::clone() {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(this);
}

void MeshStore::set(const std::string& key, const Bytes& value) {
  PrefixStore::set(key, value);
  std::lock_guard lock(mutex_);
  known_[ownKey_ = key] = value;
}

MeshStore::Bytes MeshStore::get(const std::string& key) {
  wait({key});
  if (int rank = 0; fieldsOf(key.substr(key.rfind('/') + 1)) >> rank) {
    std::lock_guard lock(mutex_);
    contacted_.push_back(rank);
  }
  std::optional<Bytes> value = recall(key);
  return value ? *value : PrefixStore::get(key);
}

std::vector<MeshStore::Bytes> MeshStore::multiGet(const std::vector<std::string>& keys) {
  wait(keys);
  return PrefixStore::multiGet(keys);
}

void MeshStore::wait(const std::vector<std::string>& keys) {
  wait(keys, getTimeout());
}

void MeshStore::wait(const std::vector<std::string>& keys, const Milliseconds& timeout) {
  std::vector<std::string> unknown = keys;
  std::erase_if(unknown, [&](const std::string& key) { return recall(key).has_value(); });
  Time deadline = timeout > 0ms ? after(timeout) : kNever;
  if (!awaitKeys(*this, unknown, ranks_, [&] { return cancelled_ || Clock::now() >= deadline; })) {
    throw std::runtime_error(cancelled_ ? "the group was closed"
                                        : "Timed out waiting for a rank that has not made its first CPU call");
  }
}

}  // namespace frnccl
