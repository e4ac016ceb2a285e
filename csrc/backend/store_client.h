#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "diagnosis/store/client.h"

namespace frnccl {

// Returns the agent's way to `store`: a socket of its own to a plain TCPStore that answers it, or else the store
// object.
std::unique_ptr<StoreClient> makeStoreClient(c10::intrusive_ptr<c10d::Store> store, bool encrypted,
                                             Milliseconds timeout);

// Remembers the port of a TCPStore, so that a thread which waits there can be told from one in other network I/O.
void rememberStorePort(const c10::intrusive_ptr<c10d::Store>& store);
bool isStorePort(uint16_t port);

}  // namespace frnccl
