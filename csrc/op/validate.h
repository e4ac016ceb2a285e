#pragma once

#include <stdexcept>

#include "op/operation.h"

namespace frnccl {

// The cause alone. The group adds its own name, and raises it as ValueError or TypeError.
struct BadArgument : std::invalid_argument {
  BadArgument(const std::string& cause, bool isTypeError) : std::invalid_argument(cause), isTypeError(isTypeError) {}
  bool isTypeError;
};

// Checks all that one rank can know by itself, and sets `op.device`. Throws BadArgument.
void validate(Operation& op, int rank, int size, bool batched);

}  // namespace frnccl
