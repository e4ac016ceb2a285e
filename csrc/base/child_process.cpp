#include "base/child_process.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/thread.h"

namespace frnccl {
namespace {

std::vector<char*> nullTerminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) {
    pointers.push_back(const_cast<char*>(text.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

ChildProcess::ChildProcess(const Command& command) {
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    throwErrno("socketpair");
  }
  socket_ = Descriptor(ends[0]);
  Descriptor childEnd(ends[1]);

  // The child keeps our threads' signal mask, so the launcher's SIGTERM to the process group lets it finish.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, childEnd.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, childEnd.get(), STDOUT_FILENO);
  std::vector<char*> arguments = nullTerminated(command.arguments);
  std::vector<char*> environment = nullTerminated(command.environment);
  int error = ::posix_spawn(&pid_, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    errno = error;
    throwErrno("cannot start " + command.arguments[0]);
  }
}

ChildProcess::~ChildProcess() {
  // If the user's code has reaped it, its pid may be another process's by now.
  auto reaped = [&] { return ::waitpid(pid_, nullptr, WNOHANG) != 0; };
  if (!reaped()) {
    ::kill(pid_, SIGKILL);
    pollUntil(reaped, after(1s));
  }
}

bool ChildProcess::write(std::string_view bytes, Time deadline) {
  return sendAll(socket_.get(), bytes, deadline);
}

void ChildProcess::endInput() {
  ::shutdown(socket_.get(), SHUT_WR);
}

std::optional<std::string> ChildProcess::output(Time deadline) {
  endInput();
  std::string text;
  char block[4096];
  while (awaitDescriptor(socket_.get(), POLLIN, deadline)) {
    ssize_t size = ::read(socket_.get(), block, sizeof block);
    if (size <= 0) {
      return text;
    }
    text.append(block, size);
  }
  return std::nullopt;
}

}  // namespace frnccl
