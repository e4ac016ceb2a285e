#include "bindings/stack_capture.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <unordered_map>

#include "base/hash.h"
#include "base/per_process.h"
#include "bindings/frames.h"
#include "bindings/gil.h"

#include <frameobject.h>

namespace frnccl {
namespace {

constexpr size_t kMostCachedStacks = 2048;

struct StackCache {
  struct Item {
    std::shared_ptr<const Stack> stack;
    std::vector<PyObject*> codes;  // Kept alive, because the key is made of their addresses.
  };

  std::mutex mutex;  // A leaf.
  std::unordered_map<uint64_t, Item> items;
};

uint64_t keyOf(PyThreadState* thread) {
  thread_local const uint64_t threadId = ::gettid();  // Unlike pthread_self(), the next thread does not inherit it.
  uint64_t key = threadId;
  if (!thread) {
    return key;
  }
  size_t depth = 0;
#if FRNCCL_READS_FRAMES
  // Only this thread changes its frames, and it is here. An instruction's address tells both code and line.
  for (auto* frame = *topFrameSlot(thread, *thread); frame && depth++ < 2 * kDeepestStack; frame = frame->previous) {
    key = hashStep(key, reinterpret_cast<uintptr_t>(instructionOf(*frame)));
  }
#else
  HoldGil gil;
  PyFrameObject* frame = PyThreadState_GetFrame(thread);
  while (frame && depth++ < kDeepestStack) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    key = hashCombine(hashCombine(key, reinterpret_cast<uintptr_t>(code)), PyFrame_GetLineNumber(frame));
    Py_DECREF(code);
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);
#endif
  return key;
}

std::shared_ptr<const Stack> render(StackCache& cache, uint64_t key, PyThreadState* thread) {
  std::string name = threadName(::gettid());
  auto gil = thread ? std::make_unique<HoldGil>() : nullptr;
  StackCache::Item item;
  std::vector<Frame> frames;
  if (thread) {
    frames = readFrames(thread, &item.codes);
    name = pythonThreadName().value_or(name);
  }
  auto stack = item.stack = std::make_shared<Stack>(pthread_self(), name, frames);

  std::unordered_map<uint64_t, StackCache::Item> evicted;
  std::unique_lock lock(cache.mutex);
  if (gil && cache.items.size() >= kMostCachedStacks) {
    evicted.swap(cache.items);
  }
  cache.items.emplace(key, std::move(item));
  lock.unlock();
  for (auto& [oldKey, old] : evicted) {
    for (PyObject* code : old.codes) {
      Py_DECREF(code);
    }
  }
  return stack;
}

}  // namespace

std::shared_ptr<const Stack> captureCallerStack() {
  PyThreadState* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  uint64_t key = keyOf(thread);
  StackCache& cache = PerProcess<StackCache>::get();
  std::unique_lock lock(cache.mutex);
  if (auto found = cache.items.find(key); found != cache.items.end()) {
    return found->second.stack;
  }
  lock.unlock();
  return render(cache, key, thread);
}

}  // namespace frnccl
