// The arguments of three ops, the same for CPU and CUDA. steerx/ops/guidance/ defines the results.
//
// Python has checked shapes, dtypes and devices, and never launches with an empty output or vocabulary.
// Arrays are contiguous unless they have a stride, which counts elements and may be 0. A pointer is aligned
// to its element only. The *contents* of every array, ids and counts included, are untrusted.
#pragma once

#include "dtype.h"

namespace steerx {

struct SelectArgs {
  const void* scores;  // [batch, vocab] of dtype
  DType dtype;
  int64_t batch;
  int64_t vocab;  // below 2^31
  int64_t row_stride;
  int64_t k;          // 1 to vocab
  float top_p;        // 1 means no nucleus cut
  bool renormalize;   // the nucleus is a share of the k best tokens' mass, not of the whole row's
  int64_t* ids;       // out [batch, k]; -1 past the count
  float* top_scores;  // out [batch, k]; -inf past the count
  int32_t* counts;    // out [batch]
};

struct MarginsArgs {
  const void* states;  // [batch, k, hidden] of dtype
  DType dtype;
  int64_t batch;
  int64_t k;
  int64_t hidden;  // may be 0
  int64_t probes;
  const float* weight;    // [probes, hidden]
  const float* biases;    // [probes], or null for `bias` everywhere
  float bias;
  const int32_t* counts;  // [batch], or null for k everywhere; slots past the count give 0
  float* margins;         // out [batch, k, probes]
};

enum class Normalize : int32_t { kNone = 0, kMinMax = 1, kSoftmax = 2, kClamp = 3, kCenter = 4 };

struct ShiftArgs {
  const void* scores;  // [batch, vocab] of dtype
  DType dtype;
  int64_t batch;
  int64_t vocab;
  int64_t row_stride;
  int64_t k;                // may be 0, and may exceed vocab
  const int64_t* ids;       // [batch, k]
  const float* top_scores;  // [batch, k]; the weights of Normalize::kCenter
  const int32_t* counts;    // [batch]
  const float* values;      // [batch, k]
  const float* betas;       // [batch], or null for `beta` everywhere
  float beta;
  Normalize normalize;
  bool invert;
  bool mask;  // other tokens become -inf, unless the row has no used slot
  void* out;  // out [batch, vocab] of dtype
};

}  // namespace steerx
