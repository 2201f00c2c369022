// The arguments of head_shift, under the rules of args.h, and how it hands them to the two ops that it calls.
#pragma once

#include "args.h"

namespace steerx {

struct HeadArgs {
  const void* scores;  // [batch, vocab] of dtype
  DType dtype;
  int64_t batch;
  int64_t vocab;
  int64_t row_stride;
  int64_t k;  // this and the next two as in SelectArgs
  float top_p;
  bool renormalize;
  int64_t limit;           // 1 to k: how many of the selected tokens are candidates
  const void* embeddings;  // [vocab, hidden] of embedding_dtype
  DType embedding_dtype;
  int64_t hidden;  // may be 0
  int64_t embedding_stride;
  const float* queries;  // [batch, hidden]
  const float* tables;   // [table_count, vocab]
  int64_t table_count;
  const int64_t* heads;    // [batch], or null for 0 everywhere
  const float* strengths;  // [batch], or null for `strength` everywhere
  float strength;
  Normalize normalize;
  bool mask;
  void* out;  // out [batch, vocab] of dtype
};

// What passes from one stage to the next.
struct HeadSlots {
  int64_t* ids;       // [batch, k]
  float* top_scores;  // [batch, k]
  int32_t* counts;    // [batch]
  float* values;      // [batch, k]
};

// Null for a row that is not steered.
STEERX_FN const float* row_table(const HeadArgs& args, int64_t row) {
  const int64_t head = args.heads ? args.heads[row] : 0;
  const float strength = args.strengths ? args.strengths[row] : args.strength;
  return head >= 0 && head < args.table_count && strength != 0.0f ? args.tables + head * args.vocab : nullptr;
}

// shift_logits copies a row that has none.
STEERX_FN int32_t valued_slots(const HeadArgs& args, const float* table, int32_t selected) {
  return !table ? 0 : selected < args.limit ? selected : static_cast<int32_t>(args.limit);
}

STEERX_FN SelectArgs selection(const HeadArgs& args, const HeadSlots& slots) {
  return {args.scores, args.dtype,       args.batch, args.vocab,       args.row_stride, args.k,
          args.top_p,  args.renormalize, slots.ids,  slots.top_scores, slots.counts};
}

STEERX_FN ShiftArgs shifting(const HeadArgs& args, const HeadSlots& slots) {
  return {args.scores,    args.dtype,       args.batch,   args.vocab,   args.row_stride, args.k,
          slots.ids,      slots.top_scores, slots.counts, slots.values, args.strengths,  args.strength,
          args.normalize, /*invert=*/false, args.mask,    args.out};
}

}  // namespace steerx
