// What Python passes to C++ at each init_process_group, and for each group.
#include "backend/session.h"

#include "bindings/module.h"
#include "transport/nccl/options.h"

namespace frnccl {
namespace {

c10::intrusive_ptr<c10d::Backend> createGloo(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                             Milliseconds timeout, bool lazy) {
  py::gil_scoped_acquire gil;
  try {
    py::object gloo = py::module_::import("frnccl.backend.gloo").attr("create_gloo")(store, rank, size, timeout, lazy);
    return gloo.cast<c10::intrusive_ptr<c10d::Backend>>();
  } catch (const py::error_already_set& error) {
    throw std::runtime_error(py::str(error.value()));
  }
}

RecorderConfig makeRecorderConfig(std::string path, std::string copyPath, size_t capacity, int rank, int worldSize,
                                  int attempt, std::string run, std::string job, uint32_t stallMs, uint32_t startupMs,
                                  uint32_t hashEvery) {
  return {.path = std::move(path),
          .copyPath = std::move(copyPath),
          .capacity = capacity,
          .rank = rank,
          .worldSize = worldSize,
          .attempt = attempt,
          .run = std::move(run),
          .job = std::move(job),
          .torchVersion = FRNCCL_TORCH_VERSION,
          .frncclVersion = FRNCCL_VERSION,
          .stallMs = stallMs,
          .hashEvery = hashEvery,
          .startupMs = startupMs};
}

NcclSettings makeNcclSettings(int errorHandling, bool blockingWait, bool timing, bool highPriority, bool nonblocking,
                              bool nanCheck, int ranksPerRoot) {
  return {ErrorHandling(errorHandling), blockingWait, timing, highPriority, nonblocking, nanCheck, ranksPerRoot};
}

std::shared_ptr<Session> makeSession(c10::intrusive_ptr<c10d::Store> store, RecorderConfig recorder, std::string token,
                                     bool hasCuda, bool exitsOnFailure, bool pairRoutes, std::string requestPipe,
                                     Command helper, DiagnosisSettings diagnosis, bool storeIsEncrypted) {
  SessionConfig config{.recorder = std::move(recorder),
                       .token = std::move(token),
                       .hasCuda = hasCuda,
                       .exitsOnFailure = exitsOnFailure,
                       .pairRoutes = pairRoutes,
                       .requestPipe = std::move(requestPipe),
                       .helper = std::move(helper),
                       .diagnosis = std::move(diagnosis),
                       .storeIsEncrypted = storeIsEncrypted};
  return std::make_shared<Session>(std::move(config), std::move(store), createGloo);
}

std::optional<std::string> runToContinue(int rank, int worldSize) {
  Runtime* runtime = Runtime::peek();
  return runtime ? runtime->runToContinue(rank, worldSize) : std::nullopt;
}

}  // namespace

void bindSession(py::module_& module) {
  py::class_<Command>(module, "Command").def(py::init<std::vector<std::string>, std::vector<std::string>>());
  py::class_<RecorderConfig>(module, "RecorderConfig")
      .def(py::init(&makeRecorderConfig), py::arg("path"), py::arg("copy_path"), py::arg("capacity"), py::arg("rank"),
           py::arg("world_size"), py::arg("attempt"), py::arg("run"), py::arg("job"), py::arg("stall_ms"),
           py::arg("startup_ms"), py::arg("hash_every"));
  py::class_<NcclSettings>(module, "NcclSettings")
      .def(py::init(&makeNcclSettings), py::arg("error_handling"), py::arg("blocking_wait"), py::arg("timing"),
           py::arg("high_priority"), py::arg("nonblocking"), py::arg("nan_check"), py::arg("ranks_per_root"));
  py::class_<DiagnosisSettings>(module, "DiagnosisSettings")
      .def(py::init<Milliseconds, Milliseconds, Milliseconds, bool, bool, bool, std::string, std::string>(),
           py::arg("stall"), py::arg("startup"), py::arg("idle"), py::arg("reports_slow"), py::arg("writes_stock_dump"),
           py::arg("has_hook"), py::arg("error_file"), py::arg("node"));
  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init(&makeSession), py::arg("store"), py::arg("recorder"), py::arg("token"), py::arg("has_cuda"),
           py::arg("exits_on_failure"), py::arg("pair_routes"), py::arg("request_pipe"), py::arg("helper"),
           py::arg("diagnosis"), py::arg("store_is_encrypted"))
      .def("set_note", [](Session& self, const std::string& name, std::string json) {
        self.recorder->setNote(name, std::move(json));
      });
  module.def("note_hardware_from", [](int probe) { Runtime::get().noteHardwareFrom(Descriptor(probe)); });
  module.def("run_to_continue", runToContinue);
}

}  // namespace frnccl
