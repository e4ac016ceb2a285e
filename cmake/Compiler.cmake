# Enables C++, and sets what every target of the project is compiled with.

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # Or the failure would outlive the installation of a compiler.
  message(FATAL_ERROR
    "frnccl needs a C++20 compiler and found none. Install one (`apt install g++`, `dnf install gcc-c++`), or name it "
    "in CXX. To install only the analyzer, which needs neither torch nor a compiler, set FRNCCL_ANALYZER_ONLY=1.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of release builds")
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra)
if(FRNCCL_WERROR)
  add_compile_options(-Werror)
endif()

function(frnccl_sanitize target sanitizers)
  target_compile_options(${target} PUBLIC
    -fsanitize=${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -g -UNDEBUG)
  target_link_options(${target} PUBLIC -fsanitize=${sanitizers})
endfunction()
