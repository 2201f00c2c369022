// The vectorised, single-threaded pieces of the CPU ops: one table for each instruction set.
//
// To add a kernel, write it over simd.h in a *_simd.h header, give it a field here and set the field in
// isa.cpp. Threads, memory and the standard library belong in the .cpp file that calls it.
#pragma once

#include "../common/args.h"
#include "../common/head_args.h"
#include "attention.h"
#include "linear.h"
#include "sae.h"

namespace steerx::cpu {

// Buffers of floats are padded with -inf to a multiple of this, which spares the kernels their tails.
constexpr int64_t kBlock = 32;

struct Kernels {
  // select_candidates_simd.h
  void (*group_maxima)(const void* scores, DType dtype, int64_t size, int64_t group, float* maxima);
  void (*widen_padded)(const void* scores, DType dtype, int64_t size, int64_t padded_size, float* out);
  int64_t (*count_above)(const float* values, int64_t padded_size, float floor);
  int64_t (*collect_above)(const float* values, int64_t padded_size, float floor, int64_t enough,
                           float higher_floor, int32_t* positions);
  double (*total_mass)(const void* scores, DType dtype, int64_t size, float top);

  // candidate_margins_simd.h
  void (*dot_products)(const MarginsArgs& args, int64_t first_slot, int64_t slots);

  // shift_logits_simd.h
  void (*ban)(void* scores, DType dtype, int64_t size);
  // In place. A NaN marks a slot that takes no share, and pads `values`; what such a slot gets is undefined.
  void (*values_to_shifts)(const ShiftArgs& args, const float* top_scores, float beta, int64_t size,
                           float* values);

  // head_shift_simd.h
  void (*head_values)(const HeadArgs& args, const float* table, const float* query, const int64_t* ids,
                      int64_t count, float* values);

  // sae_simd.h
  int64_t (*sae_collect)(const SaeEncodeArgs& args, int64_t row);
  void (*sae_sum)(const SaeDecodeArgs& args, int64_t row, Span columns, const SaeTerm* terms, int64_t count,
                  float* sums);

  // linear_simd.h
  void (*linear_block)(const LinearArgs& args, Span rows, Span outputs, float* scratch);

  // attention_simd.h
  void (*attend_to_prefix)(const AttentionArgs& args, const QueryBlock& block, Span slots, float* scratch,
                           float* partials);
  void (*merge_attention)(const AttentionArgs& args, const QueryBlock& block, float* partials, int64_t ranges,
                          int64_t range_stride);
};

}  // namespace steerx::cpu

// Call one only on a processor that has its instructions. The first two exist on x86-64 alone.
extern "C" {
#pragma GCC visibility push(default)
const steerx::cpu::Kernels* steerx_avx512_kernels();
const steerx::cpu::Kernels* steerx_avx2_kernels();
const steerx::cpu::Kernels* steerx_portable_kernels();
#pragma GCC visibility pop
}
