#include "record/channel_table.h"

#include "record/shared_memory.h"

namespace frnccl {

ChannelTable::ChannelTable(const TraceFile& trace)
    : slots_(trace.section<ChannelSlot>(kChannels)), used_(trace.header().channelsUsed), pending_(slots_.size()) {}

uint32_t ChannelTable::issue(const Record& record) {
  std::optional<ChannelKey> key = ChannelKey::of(record);
  if (!key || record.seq == 0) {
    return kNoSlot;
  }
  auto found = index_.find(*key);
  uint32_t slot = found != index_.end() ? found->second : claim(*key);
  if (slot != kNoSlot) {
    ++pending_[slot];
    publish(slots_[slot].lastRecord, record.id);
    publish(slots_[slot].issued, record.seq);
  }
  return slot;
}

void ChannelTable::finish(uint32_t slot, const Record& record) {
  if (slot == kNoSlot) {
    return;
  }
  --pending_[slot];
  bool done = record.outcome == Outcome::Completed || record.outcome == Outcome::Captured;
  if (done && record.seq > slots_[slot].completed) {
    publish(slots_[slot].completed, record.seq);
  }
}

void ChannelTable::retract(uint32_t slot, uint64_t seq) {
  if (slot != kNoSlot && slots_[slot].issued >= seq) {
    publish(slots_[slot].issued, seq - 1);
  }
}

uint32_t ChannelTable::claim(const ChannelKey& key) {
  uint32_t slot = used_;
  if (slot == slots_.size()) {
    slot = kNoSlot;
    for (uint32_t i = 0; i < slots_.size(); ++i) {
      if (pending_[i] == 0 && (slot == kNoSlot || slots_[i].lastRecord < slots_[slot].lastRecord)) {
        slot = i;
      }
    }
    if (slot == kNoSlot) {
      return kNoSlot;
    }
    const ChannelSlot& old = slots_[slot];
    index_.erase({old.group, old.peer, old.tag, old.kind, old.device});
  }
  publishSlot(slots_[slot],
              {.group = key.group, .peer = key.peer, .tag = key.tag, .kind = key.kind, .device = key.device});
  publish(used_, std::max(used_, slot + 1));
  index_.emplace(key, slot);
  return slot;
}

}  // namespace frnccl
