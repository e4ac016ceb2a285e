#pragma once

#include <vector>

#include "op/operation.h"
#include "record/recorder.h"

namespace frnccl {

// Fills in what a record says of a valid operation, and appends its signature to `signatures`.
void describe(const Operation& op, int rank, int size, Milliseconds timeout, Entry& entry,
              std::vector<int64_t>& signatures);

}  // namespace frnccl
