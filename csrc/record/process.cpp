#include "record/process.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <iterator>
#include <sstream>
#include <vector>

#include "base/file.h"
#include "base/text.h"
#include "record/shared_memory.h"

namespace frnccl {
namespace {

// Fields of /proc/<pid>/stat, counted from the one after the program's name.
constexpr size_t kState = 0;
constexpr size_t kFlags = 6;
constexpr size_t kStartTime = 19;

// The kernel's PF_EXITING. A killed process can take many seconds to give back its memory and its GPU.
constexpr uint64_t kExiting = 0x4;

ProcessStatus readStatus(int pid) {
  return parseStatus(readFile(concat("/proc/", pid, "/stat")));
}

}  // namespace

ProcessStatus parseStatus(const std::string& stat) {
  // The program's name may itself hold spaces and brackets.
  std::istringstream text(stat.substr(stat.rfind(')') + 1));
  std::vector<std::string> fields(std::istream_iterator<std::string>(text), {});
  if (fields.size() <= kStartTime) {
    return {};
  }
  const std::string& state = fields[kState];
  bool isGone = state == "Z" || state == "X" || (std::stoull(fields[kFlags]) & kExiting) != 0;
  bool isStopped = state == "T" || state == "t";
  return {isGone ? Observed::Gone : isStopped ? Observed::Stopped : Observed::Running, std::stoull(fields[kStartTime])};
}

void describeThisProcess(Header& header) {
  header.pid = ::getpid();
  header.processStart = readStatus(header.pid).start;
  ::gethostname(header.host, sizeof header.host - 1);
  std::string bootId = readFile("/proc/sys/kernel/random/boot_id");
  publishText(header.bootId, firstLine(bootId));
  if (struct stat space; ::stat("/proc/self/ns/pid", &space) == 0) {
    header.pidSpace = space.st_ino;
  }
}

Observed probeProcess(const Header& theirs, const Header& ours) {
  if (ours.processStart == 0 || theirs.pidSpace != ours.pidSpace ||
      std::memcmp(theirs.bootId, ours.bootId, sizeof ours.bootId) != 0) {
    return Observed::Never;
  }
  ProcessStatus status = readStatus(theirs.pid);
  return status.start == theirs.processStart ? status.state : Observed::Gone;
}

}  // namespace frnccl
