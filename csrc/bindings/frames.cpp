#include "bindings/frames.h"

#include <frameobject.h>

#include "base/file.h"
#include "base/text.h"

namespace frnccl {
namespace {

std::string toUtf8(PyObject* text) {
  PyObject* bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
  if (!bytes) {
    PyErr_Clear();
    return "?";
  }
  std::string result(PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes));
  Py_DECREF(bytes);
  return result;
}

}  // namespace

std::vector<Frame> readFrames(PyThreadState* thread, std::vector<PyObject*>* codes) {
  std::vector<Frame> frames;
  PyFrameObject* frame = PyThreadState_GetFrame(thread);
  while (frame && frames.size() < kDeepestStack) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    frames.push_back({toUtf8(code->co_filename), toUtf8(code->co_name), PyFrame_GetLineNumber(frame)});
    if (codes) {
      codes->push_back(reinterpret_cast<PyObject*>(code));
    } else {
      Py_DECREF(code);
    }
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);
  return frames;
}

// threading.current_thread() would take a lock, and register a foreign thread as a dummy.
std::optional<std::string> pythonThreadName() {
  PyObject* threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  PyObject* active = threading ? PyObject_GetAttrString(threading, "_active") : nullptr;
  PyObject* thread = active ? PyObject_CallMethod(active, "get", "k", PyThread_get_thread_ident()) : nullptr;
  PyObject* name = thread ? PyObject_GetAttrString(thread, "name") : nullptr;
  PyErr_Clear();
  auto result = name && PyUnicode_Check(name) ? std::optional(toUtf8(name)) : std::nullopt;
  for (PyObject* object : {name, thread, active}) {
    Py_XDECREF(object);
  }
  return result;
}

std::string threadName(long nativeId) {
  return std::string(firstLine(readFile(concat("/proc/self/task/", nativeId, "/comm"))));
}

}  // namespace frnccl
