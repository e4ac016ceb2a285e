// What Python asks of this process's traces, and tells them.
#include "base/text.h"
#include "bindings/module.h"
#include "bindings/thread_details.h"
#include "record/snapshot.h"
#include "watchdog/runtime.h"

namespace frnccl {
namespace {

std::shared_ptr<Recorder> ownRecorder() {
  Runtime* runtime = Runtime::peek();
  return runtime ? runtime->recorder() : nullptr;
}

std::optional<std::string> snapshot() {
  py::gil_scoped_release released;
  std::shared_ptr<Recorder> recorder = ownRecorder();
  if (!recorder) {
    return std::nullopt;
  }
  Runtime::get().poller.refresh();
  Runtime::get().table.preservePending(*recorder);
  return takeSnapshot(recorder->trace());
}

void saveTrace(const std::string& path) {
  std::optional<std::string> bytes = snapshot();
  if (!bytes) {
    throw std::runtime_error("there is no trace yet: this process has created no frnccl group");
  }
  try {
    py::gil_scoped_release released;
    replaceFile(path, *bytes);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, path.c_str());
    throw py::error_already_set();
  }
}

std::optional<std::string> tracePath() {
  std::shared_ptr<Recorder> recorder = ownRecorder();
  return recorder && !recorder->keptAt().empty() ? std::optional(recorder->keptAt()) : std::nullopt;
}

void noteInterpreterExit(const std::string& exception, uint32_t flags, bool wantsVerdict) {
  if (Runtime* runtime = Runtime::peek()) {
    runtime->noteInterpreterExit(exception, flags, wantsVerdict);
  }
  stopAskingPython();
}

bool isOwnError(const std::string& text) {
  Runtime* runtime = Runtime::peek();
  return runtime && runtime->failures.isOwnError(text);
}

}  // namespace

void bindTrace(py::module_& module) {
  module.def("set_step", setStep);
  module.def("snapshot", []() -> py::object {
    std::optional<std::string> bytes = snapshot();
    return bytes ? py::object(py::bytes(*bytes)) : py::none();
  });
  module.def("save_trace", saveTrace);
  module.def("print_line", printLine, ReleaseGil());
  module.def("trace_path", tracePath);
  module.def("run_directory", []() -> py::object {
    std::optional<std::string> path = tracePath();
    return path ? py::module_::import("os.path").attr("dirname")(*path) : py::none();
  });
  module.def("note_interpreter_exit", noteInterpreterExit, py::arg("exception"), py::arg("flags"),
             py::arg("wants_verdict"), ReleaseGil());
  module.def("is_own_error", isOwnError);
}

}  // namespace frnccl
