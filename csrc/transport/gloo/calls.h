#pragma once

#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "op/operation.h"

namespace frnccl {

// What Gloo is doing for one collective. Each Work has a future.
struct GlooSteps {
  c10::SmallVector<c10::intrusive_ptr<c10d::Work>, 1> works;
  std::function<void()> epilogue;  // Runs once they have all succeeded. May be empty.
};

// Gloo lacks some of what NCCL has: uneven lists, PREMUL_SUM, many dtypes, and more in older versions of torch.
// Those are built here from what it does have, so that a script behaves the same on a laptop.
GlooSteps startOnGloo(c10d::Backend& gloo, const Operation& op, Milliseconds timeout);

// Whether Gloo can reduce these as one message.
bool canFuse(std::span<const Operation> operations);
GlooSteps startFusedOnGloo(c10d::Backend& gloo, std::span<const Operation> operations, Milliseconds timeout);

// A flat view of a dense tensor, of a dtype that Gloo can move.
at::Tensor movable(const at::Tensor& tensor);

}  // namespace frnccl
