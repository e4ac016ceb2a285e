#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace frnccl {

struct Stack;

// A `with` block of the user's that is running.
class Scope {
 public:
  virtual ~Scope() = default;
  // Needs no GIL.
  virtual bool hasEnded() const = 0;
};

// What the rest of the code needs of Python. The bindings implement it.
class Interpreter {
 public:
  virtual ~Interpreter() = default;

  // The calling thread's stack. It may take the GIL, so no lock may be held.
  virtual std::shared_ptr<const Stack> captureStack() = 0;

  // Where each thread is now, as JSON objects, main thread first. It returns even if the GIL is never released.
  virtual std::vector<std::string> describeThreads() = 0;

  // The generator-based context manager that made the present call, or null. It takes the GIL.
  virtual std::unique_ptr<Scope> enclosingScope() = 0;

  // Runs `blocking` with the GIL released, if this thread holds it.
  virtual void withoutGil(const std::function<void()>& blocking) = 0;
};

Interpreter& interpreter();

}  // namespace frnccl
