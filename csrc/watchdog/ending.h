// Writes into each world's trace how the process ended, which is what tells the first death from those that followed.
// All but the first two functions are safe in a signal handler, and do nothing in a forked child.
#pragma once

#include <string_view>

#include "record/layout.h"

namespace frnccl {

struct World;

// The world must live until it is no longer tracked.
void trackEnding(World& world);
void stopTrackingEnding(World& world);

// The first end wins.
void noteEnd(End end, int code, std::string_view message, Sender sender = Sender::Unknown);
// `flags` are those of the header that say where the exception came from.
void noteUncaughtException(std::string_view message, uint32_t flags);
// The status has become known. It overrides an exception if it is 0: that one was left over from earlier.
void noteExitStatus(int status);

// Something has asked the process to stop. With `isFatal`, this returns once the agents have saved their evidence.
void noteStopSignal(int number, Sender sender, bool isFatal);
// The kernel drops an ignored signal, so a launcher's request to stop will leave no mark.
void noteSigtermIgnored();

}  // namespace frnccl
