#pragma once

#include <pthread.h>

#include <atomic>

namespace frnccl {

// One T for each process. It is never destroyed, because detached threads use it until the end. A forked child
// gets a new one: the parent's may hold locks of threads that the child does not have.
template <class T>
class PerProcess {
 public:
  static T& get() {
    if (T* existing = peek()) {
      return *existing;
    }
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { instance_ = nullptr; });
    T* made = new T;
    T* first = nullptr;
    if (instance_.compare_exchange_strong(first, made)) {
      return *made;
    }
    delete made;
    return *first;
  }

  // Null until this process has called get(). Safe in a signal handler.
  static T* peek() { return instance_.load(std::memory_order_acquire); }

 private:
  static inline std::atomic<T*> instance_{nullptr};
};

}  // namespace frnccl
