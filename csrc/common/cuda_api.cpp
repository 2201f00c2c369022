// setup.py defines STEERX_CUDA_TOOLKIT and STEERX_CUDA_ARCHITECTURES if it builds csrc/cuda.
#include "cuda_api.h"

const steerx::cuda::Api* steerx_cuda_api() {
#ifdef STEERX_CUDA_TOOLKIT
  using namespace steerx::cuda;
  static const Api api{STEERX_CUDA_TOOLKIT, STEERX_CUDA_ARCHITECTURES,
                       driver_version,      select_candidates_workspace,
                       select_candidates,   candidate_margins,
                       shift_logits,        head_shift_workspace,
                       head_shift,          sae_encode,
                       sae_decode};
  return &api;
#else
  return nullptr;
#endif
}
