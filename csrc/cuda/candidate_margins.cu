// candidate_margins: margins[b, k, p] = states[b, k] . weight[p] + bias[p], summed in float32.
#include "../common/cuda_api.h"
#include "launch.cuh"
#include "reduce.cuh"
#include "vector.cuh"

namespace steerx::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockProbes = 4;  // the probes that share one read of a state

struct MarginsShared {
  float sums[kThreads / kWarpSize];
};

// One block for each state and group of probes. A whole block, because a step of decoding has few states.
template <typename T>
__global__ void __launch_bounds__(kThreads) compute_margins(MarginsArgs args, unsigned groups) {
  const unsigned state = blockIdx.x / groups;
  const unsigned k = args.k;
  const int64_t first_probe = int64_t{blockIdx.x % groups} * kBlockProbes;
  const int probes = Min{}(args.probes - first_probe, int64_t{kBlockProbes});
  float* margins = args.margins + state * args.probes + first_probe;
  if (args.counts && int64_t{state % k} >= args.counts[state / k]) {
    if (int64_t{threadIdx.x} < probes) margins[threadIdx.x] = 0.0f;
    return;
  }

  const T* row = static_cast<const T*>(args.states) + state * args.hidden;
  float sums[kBlockProbes] = {};
  for (int64_t first = threadIdx.x * kWidth<T>; first < args.hidden; first += kThreads * kWidth<T>) {
    const Vector<T> vector = load_vector(row, first, args.hidden, 0.0f);
#pragma unroll
    for (int p = 0; p < kBlockProbes; ++p) {
      if (p < probes)
        sums[p] += dot(vector, args.weight + (first_probe + p) * args.hidden, first, args.hidden);
    }
  }
#pragma unroll
  for (int p = 0; p < kBlockProbes; ++p) {
    if (p >= probes) break;
    const float sum = block_reduce(sums[p], Sum{}, shared_memory<MarginsShared>().sums);
    if (threadIdx.x == 0) margins[p] = sum + (args.biases ? args.biases[first_probe + p] : args.bias);
  }
}

}  // namespace

const char* candidate_margins(const MarginsArgs& args, void* stream) {
  const int64_t groups = ceil_div(args.probes, kBlockProbes);
  const auto kernel = with_dtype(args.dtype, [](auto zero) { return &compute_margins<decltype(zero)>; });
  return launch<MarginsShared>(kernel, args.batch * args.k * groups, kThreads, stream, args, groups);
}

}  // namespace steerx::cuda
