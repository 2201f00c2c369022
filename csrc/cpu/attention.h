// The arguments of `sibling_attention`. Strides count elements and may be 0; last dimensions are contiguous.
#pragma once

#include "linear.h"

namespace steerx::cpu {

// Only `prefix` may be 0.
struct AttentionArgs {
  const void* query;    // [batch, siblings, kv_heads * group, key_size]
  const void* keys;     // [batch, kv_heads, prefix + siblings, key_size]
  const void* values;   // [batch, kv_heads, prefix + siblings, value_size]
  const uint8_t* mask;  // [batch, siblings, prefix], 0 for a hidden slot; or null
  void* out;            // out [batch, siblings, kv_heads * group, value_size]
  DType dtype;
  int64_t batch;
  int64_t siblings;
  int64_t kv_heads;
  int64_t group;
  int64_t prefix;
  int64_t key_size;
  int64_t value_size;
  float scale;
  int64_t query_strides[3];
  int64_t key_strides[3];
  int64_t value_strides[3];
  int64_t mask_strides[2];
};

// At most kBlockRows of the siblings * group queries that share one head of keys and values.
struct QueryBlock {
  int64_t batch;
  int64_t kv_head;
  Span rows;
};

constexpr int64_t kBlockSlots = 128;  // scored at a time

// A query's softmax over a range of slots is a row of padded_stride(value_size) floats: the sum of the values
// weighted by exp(score - top), and in the last two places these.
constexpr int64_t kTop = -2, kTotalWeight = -1;

static constexpr int64_t attention_scratch(int64_t key_size) {
  return kBlockRows * (padded_stride(key_size) + padded_stride(kBlockSlots));
}

}  // namespace steerx::cpu
