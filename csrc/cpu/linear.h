// The arguments of `linear`. Strides count elements, and a pointer is aligned to its element only.
#pragma once

#include "../common/dtype.h"

namespace steerx::cpu {

// No size is 0, and every array has the same dtype.
struct LinearArgs {
  const void* x;       // [rows, inputs]
  const void* weight;  // [outputs, inputs], or [inputs, outputs] when transposed
  const void* bias;    // [outputs], or null
  void* out;           // out [rows, outputs]
  DType dtype;
  int64_t rows;
  int64_t inputs;
  int64_t outputs;
  int64_t weight_stride;
  bool transposed;
};

struct Span {
  int64_t begin;
  int64_t size;
};

// A block's inputs, or its sums when the weight is transposed, are reread from the L2 cache: 384 KiB at most.
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockInputs = 1024;
constexpr int64_t kBlockOutputs = 1024;

// Rows of floats are padded to whole tiles of the widest instruction set.
constexpr int64_t kTileFloats = 64;

static constexpr int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }
static constexpr int64_t round_up(int64_t size, int64_t step) { return divide_up(size, step) * step; }

// An extra cache line keeps the rows out of each other's cache sets.
static constexpr int64_t padded_stride(int64_t size) { return round_up(size, kTileFloats) + 16; }

constexpr int64_t kLinearScratch = kBlockRows * (padded_stride(kBlockInputs) + padded_stride(kBlockOutputs));

// Piece `index` of [0, size) cut into `pieces` nearly equal ones at multiples of `step`. It may be empty.
static constexpr Span piece(int64_t size, int64_t step, int64_t pieces, int64_t index) {
  const int64_t steps = divide_up(size, step);
  const int64_t begin = steps * index / pieces * step, end = steps * (index + 1) / pieces * step;
  return {begin, (end < size ? end : size) - begin};
}

// The calling thread's buffer, aligned to a cache line and valid until it asks again.
float* thread_scratch(int64_t floats);

// Into how many pieces, at most `limit`, to cut each of `tasks` so that all threads get the same work.
int64_t balanced_pieces(int64_t tasks, int threads, int64_t limit);

// `threads`, or 1 when so few multiplications do not pay for starting a team.
int threads_for_product(int64_t rows, int64_t weights, int threads);

}  // namespace steerx::cpu
