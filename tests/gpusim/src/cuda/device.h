// The calling thread's CUDA state.
#pragma once

#include <cuda_runtime_api.h>

namespace gpusim {

int currentDevice();

// The error that a call which needs the current device's context gets instead of running: the sticky one, or one that
// a test has planted. Like CUDA, creates that context.
cudaError_t enter(const char* call);

// The same, for a call that creates no context.
cudaError_t pendingError(const char* call);

// The error of every call in a child that was forked after CUDA had started. Such a child has none of the streams'
// threads, so a call that waits must ask before it does.
cudaError_t forkError();

// Sets the value that cudaGetLastError returns, and returns it.
cudaError_t fail(cudaError_t error);

}  // namespace gpusim
