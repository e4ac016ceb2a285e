#pragma once

#include <chrono>
#include <cstdint>

namespace frnccl {

using namespace std::chrono_literals;

// Deadlines use this clock. Only the trace uses the wall clock, which may jump.
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

inline constexpr Time kNever = Time::max();

inline int64_t wallNs() {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::system_clock::now().time_since_epoch())
      .count();
}

// Saturates, because scripts pass timeouts of centuries to mean "none".
inline Time after(Time start, Milliseconds duration) {
  return duration < std::chrono::duration_cast<Milliseconds>(kNever - start) ? start + duration : kNever;
}

inline Time after(Milliseconds duration) {
  return after(Clock::now(), duration);
}

}  // namespace frnccl
