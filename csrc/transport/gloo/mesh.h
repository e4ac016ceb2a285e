#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/clock.h"
#include "transport/gloo/mesh_store.h"

namespace frnccl {

// Makes torch's ProcessGroupGloo, whose header no wheel can compile. Unless it is `lazy`, that connects every two
// ranks, and blocks until all have called it.
using GlooFactory = c10::intrusive_ptr<c10d::Backend> (*)(c10::intrusive_ptr<c10d::Store>, int rank, int size,
                                                          Milliseconds, bool lazy);

// A Gloo group.
class Mesh {
 public:
  explicit Mesh(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}
  // A lazy group, which connects two ranks when a collective first needs that, and finds them in `addresses`.
  Mesh(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<MeshStore> addresses);
  Mesh(const Mesh&) = delete;
  ~Mesh();

  c10d::Backend& gloo() const { return *gloo_; }

  // Collectives that Gloo's workers have not finished. Their callbacks share it, and must not own the mesh.
  const std::shared_ptr<std::atomic<int>> inFlight = std::make_shared<std::atomic<int>>(0);

 private:
  bool disconnect(Time deadline) const;

  c10::intrusive_ptr<c10d::Backend> gloo_;
  const c10::intrusive_ptr<MeshStore> addresses_;
};

}  // namespace frnccl
