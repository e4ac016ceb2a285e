// The GPUSIM_LOG file. A call is logged on entry, so the last line shows where a rank is stuck.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "comm.h"

namespace gpusim {

void logCall(const char* call, const ncclComm* comm, const std::string& extra) {
  const std::string& dir = options().logDir;
  if (dir.empty())
    return;
  static const int file = [&] {
    std::string rank = envString("RANK");
    std::string name = rank.empty() ? format("pid%d", getpid()) : "rank" + rank;
    mkdir(dir.c_str(), 0777);
    return open((dir + "/" + name + ".jsonl").c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666);
  }();
  std::string line = format(R"({"call": "%s")", call);
  if (comm) {
    line += format(R"(, "comm": "%s", "nranks": %d, "rank": %d)", comm->name.c_str(), comm->size, comm->rank);
  }
  double now = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  line += extra + format(", \"time\": %.6f}\n", now);
  if (write(file, line.data(), line.size()) < 0)
    warn("cannot write the log in " + dir);
}

}  // namespace gpusim
