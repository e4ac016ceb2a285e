#pragma once

#include <memory>

#include "record/stack.h"

namespace frnccl {

// The calling thread's stack. One that was seen before costs a walk over the frames and a lookup.
std::shared_ptr<const Stack> captureCallerStack();

}  // namespace frnccl
