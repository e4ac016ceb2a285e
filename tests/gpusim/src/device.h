// The calling thread's CUDA state.
#pragma once

#include <cuda_runtime_api.h>

namespace gpusim {

int currentDevice();

// Sets the value that cudaGetLastError returns, and returns it.
cudaError_t fail(cudaError_t error);

}  // namespace gpusim
