// Options and small utilities shared by the CUDA half and the NCCL half.
//
// Globals here and elsewhere are leaked on purpose: stream threads and the program's own
// static destructors call into the simulator while the process exits.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#define GPUSIM_API extern "C" __attribute__((visibility("default")))

namespace gpusim {

using Clock = std::chrono::steady_clock;

inline std::string envString(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

inline long envNumber(const char* name, long fallback) {
  std::string value = envString(name);
  return value.empty() ? fallback : std::atol(value.c_str());
}

struct Options {
  int devices = std::clamp(envNumber("GPUSIM_DEVICES", 8), 1L, 64L);
  bool instant = envNumber("GPUSIM_INSTANT", 0);
  std::chrono::microseconds latency{envNumber("GPUSIM_LATENCY_US", 0)};
  size_t bufferedSendBytes = envNumber("GPUSIM_BUFFERED_SEND_BYTES", 0);
  bool skipKernels = envNumber("GPUSIM_SKIP_KERNELS", 0);
  std::string logDir = envString("GPUSIM_LOG");
  std::string mailboxDir = envString("GPUSIM_MAILBOX");
};

// Read at first use, and again in a forked child, which may have changed its environment.
inline const Options& options() {
  static std::atomic<const Options*> current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
    return nullptr;
  }();
  if (!current)
    current = new Options;
  return *current;
}

__attribute__((format(printf, 1, 2))) inline std::string format(const char* pattern, ...) {
  char text[1024];
  va_list args;
  va_start(args, pattern);
  std::vsnprintf(text, sizeof text, pattern, args);
  va_end(args);
  return text;
}

inline void warn(const std::string& text) {
  std::fprintf(stderr, "gpusim: %s\n", text.c_str());
}

// Sleeps between attempts, so that a hung rank leaves the CPU to the others.
template <typename Predicate>
void pollUntil(Predicate done) {
  using namespace std::chrono_literals;
  for (auto pause = 20us; !done(); pause = std::min(pause * 2, 1000us)) {
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace gpusim
