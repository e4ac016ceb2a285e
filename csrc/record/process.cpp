#include "record/process.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base/file.h"
#include "base/text.h"
#include "record/shared_memory.h"

namespace frnccl {
namespace {

struct ProcessStatus {
  char state = 'X';
  uint64_t start = 0;
};

ProcessStatus readStatus(int pid) {
  std::string text = readFile(concat("/proc/", pid, "/stat"));
  ProcessStatus status;
  // The second field is the program's name, which may itself hold spaces and brackets.
  if (size_t nameEnd = text.rfind(')'); nameEnd != std::string::npos) {
    std::istringstream fields(text.substr(nameEnd + 1));
    fields >> status.state;
    std::string skipped;
    for (int field = 4; field < 22; ++field) {
      fields >> skipped;
    }
    fields >> status.start;
  }
  return status;
}

}  // namespace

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
  if (status.start != theirs.processStart || status.state == 'Z' || status.state == 'X') {
    return Observed::Gone;
  }
  return status.state == 'T' || status.state == 't' ? Observed::Stopped : Observed::Running;
}

}  // namespace frnccl
