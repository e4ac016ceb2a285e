#include "bindings/module.h"

#include <torch/csrc/Exceptions.h>

#include "backend/process_group.h"
#include "bindings/digests.h"
#include "bindings/graphs.h"
#include "bindings/memory.h"
#include "transport/nccl/cuda.h"

namespace frnccl {
namespace {

using Options = ProcessGroupFRNCCL::Options;

CommunicatorOptions readForeignOptions(const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  py::gil_scoped_acquire gil;
  return py::module_::import("frnccl.backend.options").attr("read_options")(options).cast<CommunicatorOptions>();
}

// Under the names of ProcessGroupNCCL.NCCLConfig.
void bindCommunicatorOptions(py::module_& module) {
  py::class_<CommunicatorOptions> options(module, "CommunicatorOptions");
  options.def(py::init())
      .def_readwrite("is_high_priority_stream", &CommunicatorOptions::highPriority)
      .def_readwrite("net_name", &CommunicatorOptions::netName)
      .def_readwrite("comm_name", &CommunicatorOptions::commName);
  using nccl::Config;
  const std::pair<const char*, int Config::*> fields[] = {{"blocking", &Config::blocking},
                                                          {"cga_cluster_size", &Config::cgaClusterSize},
                                                          {"min_ctas", &Config::minCTAs},
                                                          {"max_ctas", &Config::maxCTAs},
                                                          {"split_share", &Config::splitShare},
                                                          {"traffic_class", &Config::trafficClass},
                                                          {"collnet_enable", &Config::collnetEnable},
                                                          {"cta_policy", &Config::CTAPolicy},
                                                          {"nvls_ctas", &Config::nvlsCTAs},
                                                          {"n_channels_per_net_peer", &Config::nChannelsPerNetPeer},
                                                          {"nvlink_centric_sched", &Config::nvlinkCentricSched}};
  for (const auto& [name, member] : fields) {
    options.def_property(
        name, [field = member](const CommunicatorOptions& self) { return self.config.*field; },
        [field = member](CommunicatorOptions& self, int value) { self.config.*field = value; });
  }
}

c10::intrusive_ptr<ProcessGroupFRNCCL> createGroup(std::shared_ptr<Session> session, std::vector<int> ranks, int rank,
                                                   Milliseconds timeout, std::string name, std::string desc,
                                                   bool servesCpu, CommunicatorOptions options, NcclSettings settings) {
  GroupSpec spec{session->makeUid(ranks), 0, ranks, rank, timeout, name, desc, servesCpu, options, settings};
  return c10::make_intrusive<ProcessGroupFRNCCL>(std::make_unique<Group>(std::move(session), std::move(spec)));
}

std::tuple<int, int, int> ncclVersion() {
  cuda::requireRuntime();
  int version = nccl::version();
  return {version / 10000, version / 100 % 100, version % 100};
}

void connectIfCudaIsUsed(ProcessGroupFRNCCL& backend) {
  backend.group().connectIfCudaIsUsed();
}

void bindBackend(py::module_& module) {
  using Self = ProcessGroupFRNCCL;
  py::class_<Self, c10::intrusive_ptr<Self>> backend(module, "ProcessGroupFRNCCL",
                                                     py::module_::import("torch._C._distributed_c10d").attr("Backend"));
  auto copy = [](const Options& self, py::args) { return c10::make_intrusive<Options>(self); };
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(backend, "Options")
      .def(py::init())
      .def_property(
          "is_high_priority_stream", [](const Options& self) { return self.communicator.highPriority; },
          [](Options& self, bool value) { self.communicator.highPriority = value; })
      .def_readwrite("config", &Options::communicator)
      .def("__copy__", copy)
      .def("__deepcopy__", copy);
  backend.def_property_readonly("options", &Self::getBackendOptions)
      .def_property_readonly("_session", [](Self& self) { return self.group().session(); })
      .def_property_readonly("_global_ranks", [](Self& self) { return self.group().spec().ranks; })
      .def_property_readonly("_in_coalescing_window", &Self::isInWindow)
      // new_group makes a communicator of its own, so ranks outside it have nothing to do.
      .def("perform_nocolor_split", [](Self&, c10::Device) {})
      .def("_allow_idle", [](Self& self) { self.group().watched().allowIdle(); })
      .def("_group_start", &Self::startCoalescing, ReleaseGil())
      .def(
          "_group_end", [](Self& self) { self.endCoalescing(); }, ReleaseGil())
      .def("_set_enable_nan_check", [](Self& self, bool enabled) { self.group().nccl().setNanCheck(enabled); })
      .def_property_readonly("uid", [](Self& self) { return self.group().spec().uid >> 1; })
      .def("comm_split_count", [](Self& self) { return self.group().communicatorSplits(); })
      .def("_connect_if_cuda_is_used", torch::wrap_pybind_function_no_gil(connectIfCudaIsUsed))
      .def_static("get_runtime_nccl_version", ncclVersion)
      .def_static("get_build_nccl_version", ncclVersion)
      .def("get_error", &Self::getError)
      .def("_is_initialized", &Self::hasCommunicator)
      .def("_set_default_timeout", &Self::setTimeout, py::arg("timeout"))
      .def("_add_ephemeral_timeout", &Self::addEphemeralTimeout, py::arg("timeout"));
  module.def("create_group", torch::wrap_pybind_function_no_gil(createGroup), py::arg("session"), py::arg("ranks"),
             py::arg("rank"), py::arg("timeout"), py::arg("name"), py::arg("desc"), py::arg("serves_cpu"),
             py::arg("options"), py::arg("settings"));
  Self::readForeignOptions = readForeignOptions;
}

}  // namespace
}  // namespace frnccl

PYBIND11_MODULE(_C, module) {
  frnccl::bindTrace(module);
  frnccl::bindSession(module);
  frnccl::bindCommunicatorOptions(module);
  frnccl::bindBackend(module);
  frnccl::bindMemory(module);
  frnccl::bindGraphs(module);
  frnccl::bindDigests(module);
}
