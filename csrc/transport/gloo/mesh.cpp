#include "transport/gloo/mesh.h"

#include <ATen/ATen.h>

#include "base/interpreter.h"
#include "base/thread.h"

namespace frnccl {
namespace {

// No rank sends on a lazy mesh, so a receive with any tag goes unanswered.
constexpr int kUnansweredTag = 0;

}  // namespace

// The first collective passes all addresses round a ring. The store is then asked only for each rank's two neighbours,
// and never again: its server may be in a rank that exits while others still have connections to make.
Mesh::Mesh(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<MeshStore> addresses)
    : gloo_(std::move(gloo)), addresses_(std::move(addresses)) {
  at::AutoDispatchBelowADInplaceOrView noAutograd;
  MeshStore::Bytes ownAddress = addresses_->ownAddress();
  std::vector<at::Tensor> own{at::from_blob(ownAddress.data(), {MeshStore::kAddressSize}, at::kByte).clone()};
  std::vector<std::vector<at::Tensor>> all{at::empty({gloo_->getSize(), MeshStore::kAddressSize}, at::kByte).unbind()};
  c10::intrusive_ptr<c10d::Work> work = gloo_->allgather(all, own);
  ++*inFlight;
  work->getFuture()->addCallback([addresses = addresses_, all, inFlight = inFlight](c10::ivalue::Future& future) {
    for (const at::Tensor& address : future.hasError() ? at::TensorList() : at::TensorList(all[0])) {
      addresses->learn(address.const_data_ptr<uint8_t>());
    }
    --*inFlight;
  });
}

// Gloo's destructor joins its workers. One may be waiting for the GIL, to free a tensor, or for a peer, until its
// timeout. So the GIL is released, and a mesh that is still busy is left to the end of the process.
Mesh::~Mesh() {
  if (addresses_) {
    addresses_->cancel();
  }
  interpreter().withoutGil([&] {
    if (pollUntil([&] { return *inFlight == 0; }, after(500ms)) && (!addresses_ || disconnect(after(2s)))) {
      gloo_.reset();
    } else {
      gloo_.release();
    }
  });
}

// A lazy group must have no connection left when it is destroyed. From then on Gloo still polls a socket that its peer
// has closed, and aborts the process if that outlives close(), as it does while a forked child holds it. The one way to
// have Gloo close its connections is a timeout. Returns whether they were closed in time.
bool Mesh::disconnect(Time deadline) const {
  auto timeOut = [gloo = gloo_.get(), peers = addresses_->contacted()] {
    std::vector<at::Tensor> unused{at::empty({1}, at::kByte)};
    for (int peer : peers) {
      try {
        gloo->recv(unused, peer, kUnansweredTag)->wait(1ms);
      } catch (const std::exception&) {
        // Either this peer had left, or all connections are closed now.
      }
    }
  };
  return startAbandonable("frnccl-close", timeOut).wait_until(deadline) == std::future_status::ready;
}

}  // namespace frnccl
