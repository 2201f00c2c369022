// One row of each op in sae.cpp.
#pragma once

#include "kernels.h"
#include "linear_tiles.h"
#include "simd.h"

namespace steerx::cpu {
namespace {

// Writes the pre-activations of kLanes latents to `pre`, and returns a bit for each active one.
template <typename T, typename Load>
STEERX_INLINE uint32_t activate(const SaeEncodeArgs& args, const T* products, int64_t first, Load read,
                                float* pre) {
  Vec value = read(products + first);
  if (args.scales) value *= read(args.scales + first);
  if (args.biases) value += read(args.biases + first);
  store(pre, value);
  return above(value, args.thresholds ? max(Vec{}, read(args.thresholds + first)) : Vec{});
}

// `args` is a copy, so that the compiler knows that no store changes it.
template <typename T>
int64_t collect_active(const SaeEncodeArgs args, int64_t row) {
  const T* products = static_cast<const T*>(args.products) + row * args.latents;
  float pre[kBlock];
  int64_t count = 0, first = 0;
  const auto record = [&](uint32_t hits) {
    for (; hits != 0; hits &= hits - 1) {
      const int lane = __builtin_ctz(hits);
      record_latent(args, row, count++, first + lane, pre[lane]);
    }
  };
  for (; first + kBlock <= args.latents; first += kBlock) {
    const auto whole = [](const auto* from) { return load(from); };
    uint32_t hits = 0;
    for (int i = 0; i < kBlock; i += kLanes) hits |= activate(args, products, first + i, whole, pre + i) << i;
    record(hits);
  }
  for (; first < args.latents; first += kLanes) {
    const int64_t left = args.latents - first;  // the lanes past it are 0, and so inactive
    const auto part = [=](const auto* from) { return left < kLanes ? load_partial(from, left) : load(from); };
    record(activate(args, products, first, part, pre));
  }
  return count;
}

int64_t sae_collect(const SaeEncodeArgs& args, int64_t row) {
  return with_dtype(args.dtype, [&](auto zero) { return collect_active<decltype(zero)>(args, row); });
}

struct Pair {
  Vec first, second;
};

template <typename T>
STEERX_INLINE Pair load_pair(const T* from) {
  return {load(from), load(from + kLanes)};
}

// The even and the odd elements, as a shift and a mask take half the time of two widening loads.
STEERX_INLINE Pair load_pair(const BFloat16* from) {
  const BitVec both = load_bytes<BitVec>(from);
  return {(Vec)(both << 16), (Vec)(both & 0xffff0000u)};
}

// Puts the sums of whole pairs into the order of their columns.
template <typename T>
STEERX_INLINE void order_sums(T, float*, int64_t) {}

STEERX_INLINE void order_sums(BFloat16, float* sums, int64_t size) {
  for (int64_t i = 0; i + 2 * kLanes <= size; i += 2 * kLanes) {
    float split[2 * kLanes];
    memcpy(split, sums + i, sizeof split);
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[i + 2 * lane] = split[lane];
      sums[i + 2 * lane + 1] = split[kLanes + lane];
    }
  }
}

// Adds `Count` decoder rows to the sums, and prefetches the `Count` after them.
template <int Count, typename T>
STEERX_INLINE void add_rows(const SaeTerm* terms, int64_t size, float* sums) {
  const T *rows[Count], *later[Count];
  Vec values[Count];
  STEERX_UNROLL for (int r = 0; r < Count; ++r) {
    rows[r] = static_cast<const T*>(terms[r].row);
    later[r] = static_cast<const T*>(terms[Count + r].row);
    values[r] = broadcast(terms[r].value);
  }
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    Pair sum = load_pair(sums + i);
    STEERX_UNROLL for (int r = 0; r < Count; ++r) {
      __builtin_prefetch(later[r] + i, 0, 2);
      const Pair weights = load_pair(rows[r] + i);
      sum = {fma(values[r], weights.first, sum.first), fma(values[r], weights.second, sum.second)};
    }
    store(sums + i, sum.first);
    store(sums + i + kLanes, sum.second);
  }
  for (; i < size; ++i) {
    for (int r = 0; r < Count; ++r) sums[i] += terms[r].value * to_float(rows[r][i]);
  }
}

void sae_sum(const SaeDecodeArgs& args, int64_t row, Span columns, const SaeTerm* terms, int64_t count,
             float* sums) {
  with_dtype(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    memset(sums, 0, round_up(columns.size, kLanes) * sizeof(float));
    int64_t term = 0;
    for (; term + kSaeTerms <= count; term += kSaeTerms) {
      add_rows<kSaeTerms, T>(terms + term, columns.size, sums);
    }
    for (; term < count; ++term) add_rows<1, T>(terms + term, columns.size, sums);
    order_sums(zero, sums, columns.size);

    const T* bias = args.bias ? static_cast<const T*>(args.bias) + columns.begin : nullptr;
    T* out = static_cast<T*>(args.out) + row * args.width + columns.begin;
    store_row(out, columns.size, [=](int64_t i, auto read) {
      return bias ? load(sums + i) + read(bias + i) : load(sums + i);
    });
  });
}

}  // namespace
}  // namespace steerx::cpu
