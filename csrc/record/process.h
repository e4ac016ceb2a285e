// What the operating system says about the process that a trace belongs to.
#pragma once

#include "record/layout.h"

namespace frnccl {

// Fills in the host, the pid, and what makes that pid unambiguous.
void describeThisProcess(Header& header);

// Observed::Never if the trace comes from another host or pid namespace than `ours`.
Observed probeProcess(const Header& theirs, const Header& ours);

}  // namespace frnccl
