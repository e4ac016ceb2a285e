#include "base/interpreter.h"

#include "bindings/frames.h"
#include "bindings/gil.h"
#include "bindings/stack_capture.h"
#include "bindings/thread_stacks.h"

#include <frameobject.h>

namespace frnccl {
namespace {

class GeneratorScope final : public Scope {
 public:
  // Takes over the reference.
  explicit GeneratorScope(PyObject* generator) : generator_(generator) {}
  ~GeneratorScope() override {
    if (Py_IsInitialized()) {
      HoldGil gil;
      Py_DECREF(generator_);
    }
  }

  bool hasEnded() const override {
#if FRNCCL_READS_FRAMES
    return reinterpret_cast<PyGenObject*>(generator_)->gi_frame_state >= FRAME_COMPLETED;
#else
    HoldGil gil;
    PyObject* frame = PyObject_GetAttrString(generator_, "gi_frame");
    Py_XDECREF(frame);
    return frame == Py_None;
#endif
  }

 private:
  PyObject* const generator_;
};

PyObject* generatorOf(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetGenerator(frame);
#else
  return Py_XNewRef(frame->f_gen);
#endif
}

class CPython final : public Interpreter {
 public:
  std::shared_ptr<const Stack> captureStack() override { return captureCallerStack(); }

  std::vector<std::string> describeThreads() override { return describePythonThreads(); }

  std::unique_ptr<Scope> enclosingScope() override {
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) {
      return nullptr;
    }
    HoldGil gil;
    PyFrameObject* frame = PyEval_GetFrame();
    PyObject* generator = frame ? generatorOf(frame) : nullptr;
    if (generator && !PyGen_Check(generator)) {
      Py_CLEAR(generator);
    }
    return generator ? std::make_unique<GeneratorScope>(generator) : nullptr;
  }

  void withoutGil(const std::function<void()>& blocking) override {
    // While the interpreter is being finalized no other thread can take the GIL anyway.
    if (!Py_IsInitialized() || !PyGILState_Check()) {
      return blocking();
    }
    PyThreadState* thread = PyEval_SaveThread();
    try {
      blocking();
    } catch (const std::exception&) {
      PyEval_RestoreThread(thread);
      throw;
    }
    PyEval_RestoreThread(thread);
  }
};

}  // namespace

Interpreter& interpreter() {
  static auto* const python = new CPython;
  return *python;
}

}  // namespace frnccl
