// What the operating system says about the process that a trace belongs to.
#pragma once

#include <string>

#include "record/layout.h"

namespace frnccl {

struct ProcessStatus {
  Observed state = Observed::Gone;
  uint64_t start = 0;  // In clock ticks since boot.
};

// Reads the text of /proc/<pid>/stat, which is empty for a process that does not exist.
ProcessStatus parseStatus(const std::string& stat);

// Fills in the host, the pid, and what makes that pid unambiguous.
void describeThisProcess(Header& header);

// Observed::Never if the trace comes from another host or pid namespace than `ours`.
Observed probeProcess(const Header& theirs, const Header& ours);

}  // namespace frnccl
