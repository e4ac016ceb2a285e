#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/clock.h"

namespace frnccl {

// Makes torch's ProcessGroupGloo, whose header no wheel can compile. It blocks until all ranks have called it.
using GlooFactory = c10::intrusive_ptr<c10d::Backend> (*)(c10::intrusive_ptr<c10d::Store>, int rank, int size,
                                                          Milliseconds);

// A Gloo group: a connection between every two of its ranks.
class Mesh {
 public:
  explicit Mesh(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}
  Mesh(const Mesh&) = delete;
  ~Mesh();

  c10d::Backend& gloo() const { return *gloo_; }

  // Collectives that Gloo's workers have not finished. Their callbacks share it, and must not own the mesh.
  const std::shared_ptr<std::atomic<int>> inFlight = std::make_shared<std::atomic<int>>(0);

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace frnccl
