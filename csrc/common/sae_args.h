// The arguments of the SAE ops, under the rules of args.h. steerx/ops/sae/ defines the results.
#pragma once

#include "dtype.h"

namespace steerx {

struct SaeEncodeArgs {
  const void* products;  // [rows, latents] of dtype
  DType dtype;
  int64_t rows;
  int64_t latents;          // below 2^31; may be 0
  const float* scales;      // [latents], or null for 1
  const float* biases;      // [latents], or null for 0
  const float* thresholds;  // [latents], or null for 0
  const int64_t* labels;    // [rows, latents]: the ids to report, or null for the columns' numbers
  int64_t capacity;         // may be 0
  int64_t* ids;             // out [rows, capacity]; -1 past the count
  float* values;            // out [rows, capacity]; 0 past the count
  int32_t* counts;          // out [rows]; may exceed the capacity
};

struct SaeDecodeArgs {
  const int64_t* ids;     // [rows, slots]
  const float* values;    // [rows, slots]
  const int32_t* counts;  // [rows]
  int64_t rows;
  int64_t slots;       // may be 0
  const void* weight;  // [latents, width] of dtype
  const void* bias;    // [width] of dtype, or null
  DType dtype;
  int64_t latents;  // may be 0
  int64_t width;
  void* out;  // out [rows, width] of dtype
};

// Writes an active latent into its slot, if there is room.
STEERX_FN void record_latent(const SaeEncodeArgs& args, int64_t row, int64_t slot, int64_t column,
                             float value) {
  if (slot >= args.capacity) return;
  args.ids[row * args.capacity + slot] = args.labels ? args.labels[row * args.latents + column] : column;
  args.values[row * args.capacity + slot] = value;
}

STEERX_FN int64_t used_slots(const SaeDecodeArgs& args, int64_t row) {
  const int64_t count = args.counts[row];
  return count < args.slots ? count : args.slots;
}

STEERX_FN bool is_latent(const SaeDecodeArgs& args, int64_t id) { return id >= 0 && id < args.latents; }

}  // namespace steerx
