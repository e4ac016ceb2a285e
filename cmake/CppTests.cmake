# Builds each tests/cpp/*_test.cpp twice, since TSan cannot share a program with ASan. Run them with ctest.

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*_test.cpp)

function(frnccl_add_tests suffix sanitizers)
  frnccl_add_recorder(recorder_${suffix})
  frnccl_sanitize(recorder_${suffix} ${sanitizers})
  target_compile_options(recorder_${suffix} PUBLIC -O1)
  foreach(source IN LISTS test_sources)
    cmake_path(GET source STEM name)
    add_executable(${name}_${suffix} "${source}")
    target_link_libraries(${name}_${suffix} PRIVATE recorder_${suffix})
    add_test(NAME ${name}_${suffix} COMMAND ${name}_${suffix})
    set_tests_properties(${name}_${suffix} PROPERTIES TIMEOUT 300)
  endforeach()
endfunction()

frnccl_add_tests(asan address,undefined)
frnccl_add_tests(tsan thread)
