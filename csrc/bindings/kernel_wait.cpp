#include "bindings/kernel_wait.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "backend/store_client.h"
#include "base/file.h"
#include "base/mutex.h"
#include "base/per_process.h"
#include "base/text.h"

namespace frnccl {
namespace {

struct KernelWait {
  std::string_view what;
  std::string path = "";
};

KernelWait waitOnSocket(int descriptor) {
  sockaddr_in6 peer{};  // An IPv4 address has its family and its port in the same places.
  socklen_t size = sizeof peer;
  bool hasPeer = ::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0;
  bool hasPort = hasPeer && (peer.sin6_family == AF_INET || peer.sin6_family == AF_INET6);
  return {hasPort && isStorePort(ntohs(peer.sin6_port)) ? "store" : "socket"};
}

// The link is made from memory, so reading it does not touch a file system that has stopped answering.
KernelWait waitOnDescriptor(int descriptor) {
  std::error_code ignored;
  std::string target = std::filesystem::read_symlink(concat("/proc/self/fd/", descriptor), ignored);
  if (target.starts_with('/')) {
    return {"file", target};
  }
  if (target.starts_with("socket:")) {
    return waitOnSocket(descriptor);
  }
  return {target.starts_with("pipe:") ? "pipe" : ""};
}

// Returns whether a futex belongs to a semaphore, as those of Python's locks do. CUDA, Gloo and the GIL wait on others.
// In glibc a semaphore has its value, 0, and after that the number of its waiters. A condition variable can have the
// same two words, but has eight times its waiters just before them.
bool isSemaphore(uint64_t address, const ReadWord& readWord) {
  constexpr uint64_t kMostWaiters = 1024;
  if (address % 8 != 0) {
    return false;
  }
  const auto* futex = reinterpret_cast<const uint64_t*>(address);
  auto countsWaiters = [](uint64_t count) { return count > 0 && count <= kMostWaiters; };
  uint64_t word = readWord(futex).value_or(0);
  bool isConditionVariable = countsWaiters((readWord(futex - 1).value_or(0) >> 32) / 8);
  return static_cast<uint32_t>(word) == 0 && countsWaiters(word >> 32) && !isConditionVariable;
}

KernelWait interpret(long call, uint64_t first, uint64_t second, const ReadWord& readWord) {
  switch (call) {
    case SYS_futex:
      return {isSemaphore(first, readWord) ? "lock" : ""};
    case SYS_flock:
    case SYS_fcntl:
      return {call == SYS_flock || second == F_SETLKW ? "lock" : "", waitOnDescriptor(static_cast<int>(first)).path};
    case SYS_nanosleep:
    case SYS_clock_nanosleep:
      return {"sleep"};
    case SYS_wait4:
    case SYS_waitid:
      return {"child"};
    case SYS_read:
    case SYS_write:
    case SYS_readv:
    case SYS_writev:
    case SYS_pread64:
    case SYS_pwrite64:
    case SYS_fsync:
    case SYS_fdatasync:
    case SYS_getdents64:
    case SYS_fstat:
      return waitOnDescriptor(static_cast<int>(first));
    case SYS_connect:
    case SYS_accept:
    case SYS_accept4:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_sendto:
    case SYS_sendmsg:
      return waitOnSocket(static_cast<int>(first));
#ifdef __x86_64__
    case SYS_stat:
    case SYS_lstat:
    case SYS_access:
    case SYS_mkdir:
    case SYS_rename:
    case SYS_unlink:
#endif
    case SYS_openat:
    case SYS_newfstatat:
    case SYS_statx:
    case SYS_faccessat:
    case SYS_mkdirat:
    case SYS_renameat2:
    case SYS_unlinkat:
    case SYS_sendfile:
      return {"file"};
#ifdef __x86_64__
    case SYS_poll:
#endif
    case SYS_ppoll: {  // This is how a socket with a timeout waits.
      std::optional<uint64_t> polled = second == 1 ? readWord(reinterpret_cast<const uint64_t*>(first)) : std::nullopt;
      return polled ? waitOnDescriptor(static_cast<int>(*polled)) : KernelWait{};
    }
    default:
      return {};
  }
}

std::string describeSystemCall(long nativeId, const ReadWord& readWord) {
  std::istringstream fields(readFile(concat("/proc/self/task/", nativeId, "/syscall")));
  fields.imbue(std::locale::classic());
  long call = 0;
  uint64_t first = 0;
  uint64_t second = 0;
  KernelWait wait =
      fields >> call >> std::hex >> first >> second ? interpret(call, first, second, readWord) : KernelWait{};
  if (wait.what.empty()) {
    return "";
  }
  std::string json = concat("\"waits\":[\"", wait.what, "\",");
  appendJson(json, wait.path);
  return json + "],";
}

// The kernel blocks a signal for as long as its handler runs.
bool isHandlingSigterm(long nativeId) {
  std::string status = readFile(concat("/proc/self/task/", nativeId, "/status"));
  size_t field = status.find("SigBlk:");
  return field != std::string::npos && (std::strtoull(&status[field + 7], nullptr, 16) >> (SIGTERM - 1) & 1);
}

struct LastWaitOfMainThread {
  Mutex mutex;  // A leaf.
  std::string place FRNCCL_GUARDED_BY(mutex);
  std::string json FRNCCL_GUARDED_BY(mutex);
};

}  // namespace

std::string describeKernelWait(long nativeId, std::span<const Frame> frames, const ReadWord& readWord) {
  std::string json = describeSystemCall(nativeId, readWord);
  if (nativeId != ::getpid()) {
    return json;
  }
  // A launcher's SIGTERM takes a stuck main thread out of its wait, just before the last stacks are written.
  bool isInterrupted = isHandlingSigterm(nativeId);
  std::string place = stackJson(0, "", frames);
  auto& last = PerProcess<LastWaitOfMainThread>::get();
  Lock lock(last.mutex);
  if (isInterrupted) {
    return last.place == place ? last.json : "";
  }
  last.place = std::move(place);
  return last.json = std::move(json);
}

}  // namespace frnccl
