#include "cuda_api.h"

const steerx::cuda::Api* steerx_cuda_api() {
  using namespace steerx::cuda;
  static const Api api{check_device, select_workspace_bytes, launch_select, launch_margins, launch_shift,
                       launch_sae_encode, launch_sae_decode};
  return &api;
}
