// What csrc/cuda/*.cu implements. It includes no CUDA header, so the host compiler can read it.
//
// A launcher enqueues work on `stream` (a cudaStream_t) of the current device, and neither allocates nor
// synchronises. `workspace` is uninitialised device memory of OP_workspace(args) bytes, aligned to 16 bytes.
// The result is null, or an error message in static storage.
#pragma once

#include "args.h"
#include "head_args.h"
#include "sae_args.h"

namespace steerx::cuda {

// The newest CUDA that the driver runs, as 1000 * major + 10 * minor; 0 without a driver. Opens no context.
int driver_version();

int64_t select_candidates_workspace(const SelectArgs& args);
const char* select_candidates(const SelectArgs& args, void* workspace, void* stream);
const char* candidate_margins(const MarginsArgs& args, void* stream);
const char* shift_logits(const ShiftArgs& args, void* stream);
int64_t head_shift_workspace(const HeadArgs& args);
const char* head_shift(const HeadArgs& args, void* workspace, void* stream);
const char* sae_encode(const SaeEncodeArgs& args, void* stream);
const char* sae_decode(const SaeDecodeArgs& args, void* stream);

// The bindings call through this table, so they can drive another build of the same sources: the tests'
// emulator is a plain shared library of csrc/cuda/*.cu and cuda_api.cpp.
struct Api {
  int toolkit;                // the major version of the CUDA that built these kernels
  const char* architectures;  // such as "sm_75 sm_80"
  decltype(cuda::driver_version)* driver_version;
  decltype(cuda::select_candidates_workspace)* select_candidates_workspace;
  decltype(cuda::select_candidates)* select_candidates;
  decltype(cuda::candidate_margins)* candidate_margins;
  decltype(cuda::shift_logits)* shift_logits;
  decltype(cuda::head_shift_workspace)* head_shift_workspace;
  decltype(cuda::head_shift)* head_shift;
  decltype(cuda::sae_encode)* sae_encode;
  decltype(cuda::sae_decode)* sae_decode;
};

}  // namespace steerx::cuda

// Null in a build without CUDA.
extern "C" __attribute__((visibility("default"))) const steerx::cuda::Api* steerx_cuda_api();
