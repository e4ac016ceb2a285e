# Defines the target frnccl::torch and FRNCCL_TORCH_VERSION.
#
# find_package(Torch) is of no use here: for a CUDA build of torch it enables the CUDA language and demands a toolkit.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
  OUTPUT_VARIABLE torch_json
  ERROR_VARIABLE torch_error
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${torch_error}")
endif()
string(JSON torch_root GET "${torch_json}" root)
string(JSON FRNCCL_TORCH_VERSION GET "${torch_json}" version)
message(STATUS "Building against torch ${FRNCCL_TORCH_VERSION} in ${torch_root}")

# An upgrade of torch in place must reach an existing build folder.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_root}/version.py")

add_library(frnccl::torch INTERFACE IMPORTED)
# The first folder also holds the only pybind11 that can see torch's bound types.
target_include_directories(frnccl::torch INTERFACE
  "${torch_root}/include"
  "${torch_root}/include/torch/csrc/api/include")
target_link_libraries(frnccl::torch INTERFACE
  "${torch_root}/lib/libc10.so"
  "${torch_root}/lib/libtorch_cpu.so"
  "${torch_root}/lib/libtorch_python.so")
