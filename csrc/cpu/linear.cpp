// out = x @ weight.T + bias. Threads share blocks of rows and ranges of outputs, never one sum.
#include <algorithm>
#include <numeric>
#include <vector>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {

float* thread_scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), divide_up(floats, 16)));
  return reinterpret_cast<float*>(lines.data());
}

int64_t balanced_pieces(int64_t tasks, int threads, int64_t limit) {
  if (tasks >= 16 * int64_t{threads}) return std::min<int64_t>(1, limit);  // one task more hardly shows
  return std::min(threads / std::gcd<int64_t>(tasks, threads), limit);
}

int threads_for_product(int64_t rows, int64_t weights, int threads) {
  return threads_for(weights * divide_up(rows, 4), threads);  // four rows take as long as reading the weights
}

void linear(const Kernels& kernels, const LinearArgs& args, int threads) {
  constexpr int64_t kRowStep = 6, kOutputStep = 32;  // whole tiles, and whole cache lines of 16-bit values
  threads = threads_for_product(args.rows, args.inputs * args.outputs, threads);
  const int64_t blocks = divide_up(args.rows, kBlockRows), steps = divide_up(args.outputs, kOutputStep);
  // A thread rereads its weights for every block of rows, so it gets as few as still make long runs.
  const bool wide = args.outputs >= 256 * int64_t{threads};
  const int64_t ranges = wide ? threads : balanced_pieces(blocks, threads, steps);
  parallel_for(threads, ranges * blocks, [&](int64_t begin, int64_t end) {
    float* scratch = thread_scratch(kLinearScratch);
    for (int64_t task = begin; task < end; ++task) {
      const Span rows = piece(args.rows, kRowStep, blocks, task % blocks);
      kernels.linear_block(args, rows, piece(args.outputs, kOutputStep, ranges, task / blocks), scratch);
    }
  });
}

}  // namespace steerx::cpu
