#pragma once

#include "base/per_process.h"
#include "watchdog/monitor.h"

namespace frnccl {

struct WorldOptions {
  bool followsFailedPeers = false;
  std::string requestPipe;
};

// The process's background machinery, shared by all of its groups, and its course from the first init to exit.
class Runtime final : private Evidence {
 public:
  static Runtime& get() { return PerProcess<Runtime>::get(); }
  // Null before the first group, and in a forked child.
  static Runtime* peek() { return PerProcess<Runtime>::peek(); }
  // Whether this is the parent's, seen from a forked child.
  bool isInherited() const { return peek() != this; }

  Runtime();

  // Returns the trace of a world with the same run and rank, as after a repeated init, or else a new one.
  std::shared_ptr<Recorder> openTrace(const RecorderConfig& config);
  // The trace that the program means by its own: that of the oldest world. Null before the first.
  std::shared_ptr<Recorder> recorder();
  std::vector<std::shared_ptr<Recorder>> recorders() override;
  // The run that a new world of this shape continues, if the process has left one.
  std::optional<std::string> runToContinue(int rank, int worldSize);

  // For each init_process_group. It fills in the context's evidence.
  void join(RoundContext context, const WorldOptions& options);

  // Keeps the latest reading of this host's hardware probe in every trace. Once in a process.
  void noteHardwareFrom(Descriptor probe);

  void noteGroupOpened(const WatchedGroup& group);
  void noteGroupDestroying(const WatchedGroup& group);
  void noteGroupDestroyed(const WatchedGroup& group);

  // Waits until the batches that finish by themselves have an outcome: those of `group`, or of all if it is null.
  void drain(const WatchedGroup* group);

  // At the program's wish. What had finished by now still reads completed.
  void abortGroup(WatchedGroup& group, const std::string& reason);

  // From Python's atexit. `exception` describes an uncaught one, or is empty. With `wantsVerdict`, it waits for the
  // job's verdict on that, since a launcher reads a rank's error file as soon as the rank has ended.
  void noteInterpreterExit(const std::string& exception, uint32_t flags, bool wantsVerdict);
  bool isInterpreterExiting() const { return interpreterExiting_; }
  // Exit handlers run newest first, so this is called again once CUDA has registered its own.
  void runFirstAtExit();

  PendingTable table;
  Worlds worlds;
  FailureHandler failures;
  Poller poller{table, failures};
  Monitor monitor{table, poller, failures, worlds, *this};

 private:
  void refresh() override;
  void startThreads();
  void setStage(World& world, Stage stage);
  void onExit(int status);

  std::once_flag started_;
  std::atomic<bool> interpreterExiting_{false};
  std::atomic<bool> exited_{false};
  std::atomic<uint64_t> completedAtThreads_{0};  // A measure of the work done when the threads were last noted.
};

}  // namespace frnccl
