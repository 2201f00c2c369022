// select_candidates: the choice of route.
#include "../common/cuda_api.h"
#include "select_few.cuh"
#include "select_many.cuh"

namespace steerx::cuda {

int64_t select_workspace_bytes(const SelectArgs& args) {
  return sizeof(Key) * (args.k <= few::kMaxFew ? few::workspace_words(args) : many::workspace_words(args));
}

const char* launch_select(const SelectArgs& args, void* workspace, void* stream) {
  return args.k <= few::kMaxFew ? few::select(args, workspace, stream)
                                : many::select(args, workspace, stream);
}

// Looking a kernel up needs a driver that is new enough, and code for the device.
const char* check_device() {
  cudaFuncAttributes attributes;
  return error_message(cudaFuncGetAttributes(&attributes, few::merge_lists));
}

}  // namespace steerx::cuda
