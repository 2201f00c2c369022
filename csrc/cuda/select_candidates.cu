// select_candidates: the choice of route.
#include "../common/cuda_api.h"
#include "select_few.cuh"
#include "select_many.cuh"

namespace steerx::cuda {

int64_t select_candidates_workspace(const SelectArgs& args) {
  return sizeof(Key) * (args.k <= few::kMaxFew ? few::workspace_words(args) : many::workspace_words(args));
}

const char* select_candidates(const SelectArgs& args, void* workspace, void* stream) {
  return args.k <= few::kMaxFew ? few::select(args, workspace, stream)
                                : many::select(args, workspace, stream);
}

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

}  // namespace steerx::cuda
