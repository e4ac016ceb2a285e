#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace frnccl {

struct Command {
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
};

// A filter: bytes go to its stdin, then its stdout is read. It is killed if it outlives this object.
class ChildProcess {
 public:
  // Throws std::system_error.
  explicit ChildProcess(const Command& command);
  ChildProcess(const ChildProcess&) = delete;
  ~ChildProcess();

  bool write(std::string_view bytes, Time deadline);
  void endInput();
  // Empty if the child had not finished by the deadline.
  std::optional<std::string> output(Time deadline);

 private:
  Descriptor socket_;  // A socket and not pipes, for MSG_NOSIGNAL and shutdown(), which a fork cannot hold open.
  pid_t pid_ = -1;
};

}  // namespace frnccl
