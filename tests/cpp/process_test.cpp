// What /proc says of a process.
#include "record/process.h"

#include <gtest/gtest.h>

#include "base/text.h"

namespace frnccl::test {
namespace {

ProcessStatus statusOf(char state, int flags = 0x400100) {
  return parseStatus(
      concat("42 (odd) Z name) ", state, " 1 42 42 0 -1 ", flags, " 0 0 0 0 0 0 0 0 20 0 9 0 777 4096 1"));
}

TEST(Process, RunsThoughItWaitsInADriver) {
  EXPECT_EQ(statusOf('D').state, Observed::Running);
  EXPECT_EQ(statusOf('D').start, 777);
}

TEST(Process, IsStoppedByASignalOrADebugger) {
  EXPECT_EQ(statusOf('T').state, Observed::Stopped);
  EXPECT_EQ(statusOf('t').state, Observed::Stopped);
}

TEST(Process, IsGoneOnceItHasBegunToExit) {
  EXPECT_EQ(statusOf('D', 0x400104).state, Observed::Gone);
  EXPECT_EQ(statusOf('Z').state, Observed::Gone);
  EXPECT_EQ(parseStatus("").state, Observed::Gone);
}

}  // namespace
}  // namespace frnccl::test
