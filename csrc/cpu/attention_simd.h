// The two passes of attention.cpp: an online softmax between two products of linear_tiles.h, and the merge.
#pragma once

#include "attention.h"
#include "linear_tiles.h"

namespace steerx::cpu {
namespace {

template <typename T>
const T* vector_at(const void* data, const int64_t (&strides)[3], int64_t i, int64_t j, int64_t k) {
  return static_cast<const T*>(data) + i * strides[0] + j * strides[1] + k * strides[2];
}

// Calls body(row of the block, sibling, query head) for each query.
template <typename Body>
STEERX_INLINE void for_each_query(const AttentionArgs& args, const QueryBlock& block, Body body) {
  int64_t sibling = block.rows.begin / args.group, member = block.rows.begin % args.group;
  for (int64_t row = 0; row < block.rows.size; ++row) {
    body(row, sibling, block.kv_head * args.group + member);
    if (++member == args.group) member = 0, ++sibling;
  }
}

const uint8_t* mask_row(const AttentionArgs& args, const QueryBlock& block, int64_t sibling) {
  return args.mask + block.batch * args.mask_strides[0] + sibling * args.mask_strides[1];
}

// True over left padding, and before a sliding window.
bool hidden_from_all(const AttentionArgs& args, const QueryBlock& block, Span slots) {
  const int64_t last = (block.rows.begin + block.rows.size - 1) / args.group;
  uint8_t seen = 0;
  for (int64_t sibling = block.rows.begin / args.group; sibling <= last && !seen; ++sibling) {
    const uint8_t* mask = mask_row(args, block, sibling) + slots.begin;
    for (int64_t i = 0; i < slots.size; ++i) seen |= mask[i];
  }
  return !seen;
}

void hide_slots(float* __restrict scores, const uint8_t* __restrict mask, int64_t slots) {
  if (!memchr(mask, 0, slots)) return;
  for (int64_t i = 0; i < slots; ++i) scores[i] = mask[i] ? scores[i] : -INFINITY;
}

// Turns one query's scores into weights, and rescales its partial softmax if they hold a new top.
STEERX_INLINE void weigh_slots(float* scores, int64_t slots, float* partial, int64_t partial_size) {
  const int64_t padded = round_up(slots, 2 * kLanes);
  for (int64_t i = slots; i < padded; ++i) scores[i] = -INFINITY;
  float* state = partial + partial_size;
  Vec even = broadcast(state[kTop]), odd = even;
  for (int64_t i = 0; i < padded; i += 2 * kLanes) {
    even = max(load(scores + i), even), odd = max(load(scores + i + kLanes), odd);
  }
  const float top = reduce_max(max(even, odd));
  if (top > state[kTop] && state[kTotalWeight] > 0.0f) {
    const Vec decay = exp_nonpositive(broadcast(state[kTop] - top));
    for (int64_t i = 0; i < partial_size; i += kLanes) store(partial + i, load(partial + i) * decay);
  }
  state[kTop] = top;
  Vec total{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec gaps = load(scores + i) - top;
    const Vec weights = gaps == gaps ? exp_nonpositive(gaps) : gaps;  // a NaN must reach the output
    store(scores + i, weights);
    total += weights;
  }
  state[kTotalWeight] += reduce_add(total);
}

template <typename T>
void attend(const AttentionArgs& args, const QueryBlock& block, Span slots, float* queries, float* partials) {
  const int64_t rows = block.rows.size, query_stride = padded_stride(args.key_size);
  const int64_t score_stride = padded_stride(kBlockSlots), partial_size = padded_stride(args.value_size);
  float* scores = queries + rows * query_stride;
  memset(partials, 0, rows * partial_size * sizeof(float));
  for_each_query(args, block, [&](int64_t row, int64_t sibling, int64_t head) {
    const T* query = vector_at<T>(args.query, args.query_strides, block.batch, sibling, head);
    stage_row(query, args.key_size, args.scale, queries + row * query_stride);
    (partials + (row + 1) * partial_size)[kTop] = -largest_finite(0.0f);  // -inf would make hidden slots NaN
  });
  for (int64_t slot = slots.begin, end = slot + slots.size; slot < end; slot += kBlockSlots) {
    const int64_t count = smaller(kBlockSlots, end - slot);
    if (args.mask && hidden_from_all(args, block, {slot, count})) continue;
    const T* keys = vector_at<T>(args.keys, args.key_strides, block.batch, block.kv_head, slot);
    for (int64_t i = 0; i < args.key_size; i += kBlockInputs) {
      const int64_t inputs = smaller(kBlockInputs, args.key_size - i);
      const Product scored{queries + i, query_stride, scores, score_stride, rows, inputs, count, i > 0};
      multiply(scored, keys + i, args.key_strides[2]);
    }
    for_each_query(args, block, [&](int64_t row, int64_t sibling, int64_t) {
      if (args.mask) hide_slots(scores + row * score_stride, mask_row(args, block, sibling) + slot, count);
      weigh_slots(scores + row * score_stride, count, partials + row * partial_size, partial_size);
    });
    const T* values = vector_at<T>(args.values, args.value_strides, block.batch, block.kv_head, slot);
    const Product weighted{scores, score_stride, partials, partial_size, rows, count, args.value_size, true};
    multiply_transposed(weighted, values, args.value_strides[2]);
  }
}

template <typename T>
STEERX_INLINE float dot(const T* a, const T* b, int64_t size) {
  Vec sums{};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) sums = fma(load(a + i), load(b + i), sums);
  if (i < size) sums = fma(load_partial(a + i, size - i), load_partial(b + i, size - i), sums);
  return reduce_add(sums);
}

template <typename T>
void merge(const AttentionArgs& args, const QueryBlock& block, float* partials, int64_t ranges,
           int64_t stride) {
  const int64_t partial_size = padded_stride(args.value_size), heads = args.kv_heads * args.group;
  for_each_query(args, block, [&](int64_t row, int64_t sibling, int64_t head) {
    const int64_t own = args.prefix + sibling, index = (block.batch * args.siblings + sibling) * heads + head;
    const T* query = vector_at<T>(args.query, args.query_strides, block.batch, sibling, head);
    const T* key = vector_at<T>(args.keys, args.key_strides, block.batch, block.kv_head, own);
    const T* value = vector_at<T>(args.values, args.value_strides, block.batch, block.kv_head, own);
    const float score = dot(query, key, args.key_size) * args.scale;
    const auto partial = [=](int64_t range) { return partials + range * stride + row * partial_size; };
    const auto state = [=](int64_t range) { return partial(range) + partial_size; };

    float top = score;
    for (int64_t range = 0; range < ranges; ++range) {
      if (state(range)[kTop] > top) top = state(range)[kTop];
    }
    const float own_weight = expf(score - top);
    float total = own_weight;
    for (int64_t range = 0; range < ranges; ++range) {
      state(range)[kTop] = expf(state(range)[kTop] - top);  // from here on, the range's weight
      total += state(range)[kTop] * state(range)[kTotalWeight];
    }
    const float share = 1.0f / total;
    T* out = static_cast<T*>(args.out) + index * args.value_size;
    store_row(out, args.value_size, [=](int64_t i, auto read) {
      Vec sum = read(value + i) * own_weight;
      for (int64_t range = 0; range < ranges; ++range) sum += load(partial(range) + i) * state(range)[kTop];
      return sum * share;
    });
  });
}

void attend_to_prefix(const AttentionArgs& args, const QueryBlock& block, Span slots, float* scratch,
                      float* partials) {
  with_dtype(args.dtype, [&](auto zero) { attend<decltype(zero)>(args, block, slots, scratch, partials); });
}

void merge_attention(const AttentionArgs& args, const QueryBlock& block, float* partials, int64_t ranges,
                     int64_t stride) {
  with_dtype(args.dtype, [&](auto zero) { merge<decltype(zero)>(args, block, partials, ranges, stride); });
}

}  // namespace
}  // namespace steerx::cpu
