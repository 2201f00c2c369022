// What csrc/cuda/*.cu implements. It includes no CUDA header, so the host compiler can read it.
//
// A launcher enqueues work on `stream` (a cudaStream_t) of the current device, and neither allocates nor
// synchronises. `workspace` is uninitialised device memory of workspace_bytes(args), aligned to 16 bytes,
// or null when that is 0. The result is null, or an error message in static storage.
#pragma once

#include "args.h"
#include "sae_args.h"

namespace steerx::cuda {

// Null when the current device and its driver can run these kernels; otherwise the reason.
const char* check_device();

int64_t select_workspace_bytes(const SelectArgs& args);
const char* launch_select(const SelectArgs& args, void* workspace, void* stream);
const char* launch_margins(const MarginsArgs& args, void* stream);
const char* launch_shift(const ShiftArgs& args, void* stream);
const char* launch_sae_encode(const SaeEncodeArgs& args, void* stream);
const char* launch_sae_decode(const SaeDecodeArgs& args, void* stream);

// The bindings call through this table, so they can drive another build of the same sources: the tests'
// emulator is a plain shared library of csrc/cuda/*.cu and cuda_api.cpp.
struct Api {
  decltype(cuda::check_device)* check_device;
  decltype(cuda::select_workspace_bytes)* select_workspace_bytes;
  decltype(cuda::launch_select)* launch_select;
  decltype(cuda::launch_margins)* launch_margins;
  decltype(cuda::launch_shift)* launch_shift;
  decltype(cuda::launch_sae_encode)* launch_sae_encode;
  decltype(cuda::launch_sae_decode)* launch_sae_decode;
};

}  // namespace steerx::cuda

extern "C" __attribute__((visibility("default"))) const steerx::cuda::Api* steerx_cuda_api();
