#pragma once

#include <dlfcn.h>

#include <initializer_list>

namespace frnccl {

// A function of a library that torch has loaded already, or null. The global scope comes first, so that a preloaded
// NCCL or a simulator wins, as it does for torch's own calls.
template <class Function>
void findLoaded(Function*& function, const char* name, std::initializer_list<const char*> libraries) {
  void* symbol = ::dlsym(RTLD_DEFAULT, name);
  for (const char* library : libraries) {
    if (void* handle = symbol ? nullptr : ::dlopen(library, RTLD_NOW | RTLD_NOLOAD)) {
      symbol = ::dlsym(handle, name);
    }
  }
  function = reinterpret_cast<Function*>(symbol);
}

}  // namespace frnccl
