#pragma once

#include <string>

#include "record/trace_file.h"

namespace frnccl {

// Beyond the newest `records`, a snapshot keeps only the first unfinished ones of each channel.
struct SnapshotLimits {
  size_t records = SIZE_MAX;
  size_t catalogBytes = SIZE_MAX;
};

// A compact copy of a trace, in the same format. It takes no lock, so the trace's writer never waits for it.
std::string takeSnapshot(const TraceFile& trace, SnapshotLimits limits = {});

}  // namespace frnccl
