#pragma once

#include <string>

#include "transport/nccl/nccl_api.h"

namespace frnccl {

// What a group's pg_options can say about its communicators.
struct CommunicatorOptions {
  bool highPriority = false;
  nccl::Config config;  // Its strings are the two below.
  std::string netName;
  std::string commName;

  // Valid while these options are.
  nccl::Config linkedConfig() const {
    nccl::Config linked = config;
    linked.netName = netName.empty() ? nullptr : netName.c_str();
    linked.commName = commName.empty() ? nullptr : commName.c_str();
    return linked;
  }
};

// From the environment, and the same for all groups.
struct NcclSettings {
  bool pairRoutes = true;
  bool blockingWait = false;
  bool timing = false;
  bool highPriority = false;
  bool nonblocking = false;
  bool nanCheck = false;
  int ranksPerRoot = 128;
};

}  // namespace frnccl
