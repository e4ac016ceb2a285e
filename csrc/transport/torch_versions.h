// Every difference between the supported versions of torch that the C++ has to know of.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#define FRNCCL_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

// For methods that only newer versions declare. In between, a method that happens to match still overrides.
#if FRNCCL_TORCH_AT_LEAST(14)
#define FRNCCL_OVERRIDE_FROM_2_14 override
#else
#define FRNCCL_OVERRIDE_FROM_2_14
#endif

#if FRNCCL_TORCH_AT_LEAST(16)
#define FRNCCL_OVERRIDE_FROM_2_16 override
#else
#define FRNCCL_OVERRIDE_FROM_2_16
#endif

namespace frnccl {

#if FRNCCL_TORCH_AT_LEAST(16)
inline constexpr c10::EventFlag kTimedEvent = c10::EventFlag::TIMING;
#else
inline constexpr c10::EventFlag kTimedEvent = c10::EventFlag::BACKEND_DEFAULT;
#endif

}  // namespace frnccl
