#pragma once

#include <string>

#include "pending/watched_group.h"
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

// What PyTorch's variables said when a group was created.
struct NcclSettings {
  ErrorHandling errorHandling = ErrorHandling::Exit;
  bool blockingWait = false;
  bool timing = false;
  bool highPriority = false;
  bool nonblocking = false;
  bool nanCheck = false;
  int ranksPerRoot = 128;
};

}  // namespace frnccl
