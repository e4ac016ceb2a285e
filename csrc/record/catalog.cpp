#include "record/catalog.h"

#include "record/shared_memory.h"

namespace frnccl {

uint64_t Catalog::append(std::string_view payload) {
  size_t size = sizeof(CatalogEntry) + roundUpToWord(payload.size());
  if (size > bytes_.size() / 2) {
    return 0;
  }
  uint64_t position = head_;
  size_t offset = position % bytes_.size();
  if (offset + size > bytes_.size()) {
    position += bytes_.size() - offset;
    offset = 0;
  }
  // The head moves first: that is how a reader learns that the bytes under it are no longer whole.
  publish(head_, position + size);
  CatalogEntry entry{position + 1, payload.size()};
  publishBytes(&bytes_[offset], &entry, sizeof entry);
  publishBytes(bytes_.data() + offset + sizeof entry, payload.data(), payload.size());
  return entry.reference;
}

std::optional<std::string> Catalog::read(uint64_t reference) const {
  if (reference % 8 != 1 || bytes_.empty()) {
    return std::nullopt;
  }
  size_t offset = (reference - 1) % bytes_.size();
  size_t room = bytes_.size() - offset;
  CatalogEntry entry;
  if (room < sizeof entry) {
    return std::nullopt;
  }
  observeBytes(&entry, &bytes_[offset], sizeof entry);
  if (entry.reference != reference || entry.size > room - sizeof entry) {
    return std::nullopt;
  }
  std::string payload(roundUpToWord(entry.size), '\0');
  observeBytes(payload.data(), bytes_.data() + offset + sizeof entry, payload.size());
  payload.resize(entry.size);
  return observe(head_) - (reference - 1) <= bytes_.size() ? std::optional(std::move(payload)) : std::nullopt;
}

}  // namespace frnccl
