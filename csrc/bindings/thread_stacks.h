#pragma once

#include <string>
#include <vector>

namespace frnccl {

// Where each Python thread is now, as JSON objects, main thread first. It never waits long for the GIL.
std::vector<std::string> describePythonThreads();

}  // namespace frnccl
