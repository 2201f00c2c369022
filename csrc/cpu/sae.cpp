// sae_encode: the latents where pre = product * scale + bias is above both 0 and the threshold.
// sae_decode: out[row] = sum of values[row, slot] * weight[ids[row, slot]] + bias.
#include <algorithm>
#include <vector>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {
namespace {

// Lists a row's used slots, pads the list as sae.h asks, and returns its length without the padding.
int64_t list_terms(const SaeDecodeArgs& args, int64_t row, int64_t column, std::vector<SaeTerm>& terms) {
  const char* weight = static_cast<const char*>(args.weight);
  int64_t count = 0;
  for (int64_t slot = 0, end = used_slots(args, row); slot < end; ++slot) {
    const int64_t id = args.ids[row * args.slots + slot];
    if (!is_latent(args, id)) continue;
    const char* first = weight + (id * args.width + column) * item_bytes(args.dtype);
    terms[count++] = {first, args.values[row * args.slots + slot]};
  }
  if (count > 0) std::fill_n(&terms[count], kSaeTerms, terms[count - 1]);
  return count;
}

}  // namespace

void sae_encode(const Kernels& kernels, const SaeEncodeArgs& args, int threads) {
  threads = threads_for(args.rows * (args.latents + args.capacity), threads);
  parallel_for(threads, args.rows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t count = kernels.sae_collect(args, row);
      const int64_t unused = row * args.capacity + std::min(count, args.capacity);
      std::fill(args.ids + unused, args.ids + (row + 1) * args.capacity, -1);
      std::fill(args.values + unused, args.values + (row + 1) * args.capacity, 0.0f);
      args.counts[row] = static_cast<int32_t>(count);
    }
  });
}

// Threads share rows and ranges of columns, never one sum, so a result does not depend on their number.
void sae_decode(const Kernels& kernels, const SaeDecodeArgs& args, int threads) {
  threads = threads_for(args.rows * (args.slots + 1) * args.width, threads);
  const int64_t ranges = balanced_pieces(args.rows, threads, divide_up(args.width, kTileFloats));
  parallel_for(threads, args.rows * ranges, [&](int64_t begin, int64_t end) {
    float* sums = thread_scratch(round_up(args.width, kTileFloats));
    std::vector<SaeTerm> terms(args.slots + kSaeTerms);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / ranges;
      const Span columns = piece(args.width, kTileFloats, ranges, task % ranges);
      kernels.sae_sum(args, row, columns, terms.data(), list_terms(args, row, columns.begin, terms), sums);
    }
  });
}

}  // namespace steerx::cpu
