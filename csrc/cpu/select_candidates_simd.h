// The passes of select_candidates.cpp. NaN compares false and max drops it, so it never becomes a candidate.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace steerx::cpu {
namespace {

// Folds 2 * kLanes scores into two running maxima, in any order of lanes.
template <typename T>
STEERX_INLINE void fold_maxima(const T* scores, Vec& first, Vec& second) {
  first = max(load(scores), first);
  second = max(load(scores + kLanes), second);
}

// A mask and a shift split bfloat16 pairs faster than two widening loads.
STEERX_INLINE void fold_maxima(const BFloat16* scores, Vec& first, Vec& second) {
  const BitVec pairs = load_bytes<BitVec>(scores);
  first = max((Vec)(pairs << 16), first);
  second = max((Vec)(pairs & 0xffff0000u), second);
}

template <typename T>
STEERX_INLINE float maximum_of_blocks(const T* scores, int64_t size) {
  Vec first = broadcast(-INFINITY), second = first;
  for (int64_t block = 0; block < size; block += kBlock) {
    for (int i = 0; i < kBlock; i += 2 * kLanes) fold_maxima(scores + block + i, first, second);
  }
  return reduce_max(max(first, second));
}

template <typename T>
float maximum(const T* scores, int64_t size) {
  const int64_t whole = size / kBlock * kBlock;
  float best = maximum_of_blocks(scores, whole);
  for (int64_t i = whole; i < size; ++i) best = to_float(scores[i]) > best ? to_float(scores[i]) : best;
  return best;
}

// The maximum of every `group` scores, a multiple of kBlock. The last group may be short.
void group_maxima(const void* scores, DType dtype, int64_t size, int64_t group, float* maxima) {
  with_dtype(dtype, [=](auto zero) {
    const auto* row = static_cast<const decltype(zero)*>(scores);
    float* out = maxima;
    int64_t start = 0;
    for (; start + group <= size; start += group) *out++ = maximum_of_blocks(row + start, group);
    if (start < size) *out = maximum(row + start, size - start);
  });
}

void widen_padded(const void* scores, DType dtype, int64_t size, int64_t padded_size, float* out) {
  with_dtype(dtype, [=](auto zero) {
    const auto* row = static_cast<const decltype(zero)*>(scores);
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) store(out + i, load(row + i));
    for (; i < size; ++i) out[i] = to_float(row[i]);
    for (; i < padded_size; ++i) out[i] = -INFINITY;
  });
}

int64_t count_above(const float* values, int64_t padded_size, float floor) {
  IntVec counts{};
  for (int64_t block = 0; block < padded_size; block += kBlock) {
    IntVec hits{};  // a true comparison is -1
    for (int i = 0; i < kBlock; i += kLanes) hits += load(values + block + i) > floor;
    counts -= hits;
  }
  int32_t count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
  return count;
}

// Writes the positions of the values above `floor`, in order. Once it has `enough`, later blocks must
// beat `higher_floor`.
int64_t collect_above(const float* values, int64_t padded_size, float floor, int64_t enough,
                      float higher_floor, int32_t* positions) {
  static_assert(kBlock == 32, "a block's hits fill one uint32_t");
  Vec limit = broadcast(floor);
  int64_t count = 0;
  for (int64_t block = 0; block < padded_size; block += kBlock) {
    uint32_t hits = 0;
    for (int i = 0; i < kBlock; i += kLanes) hits |= above(load(values + block + i), limit) << i;
    if (hits == 0) continue;
    for (; hits != 0; hits &= hits - 1)
      positions[count++] = static_cast<int32_t>(block + __builtin_ctz(hits));
    if (count >= enough) limit = broadcast(higher_floor);
  }
  return count;
}

// mass() of order.h, for a `top` above -inf.
STEERX_INLINE Vec masses(Vec scores, float top) {
  return scores == top ? broadcast(1.0f) : exp_nonpositive(scores - top);
}

template <typename T, typename Masses>
double sum_masses(const T* scores, int64_t size, Masses masses_of) {
  LongSum sum;
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    sum.add(masses_of(load(scores + i)) + masses_of(load(scores + i + kLanes)));
  }
  for (; i < size; i += kLanes) {
    sum.add(masses_of(i + kLanes <= size ? load(scores + i) : load_partial(scores + i, size - i, -INFINITY)));
  }
  return sum.total();
}

double total_mass(const void* scores, DType dtype, int64_t size, float top) {
  return with_dtype(dtype, [=](auto zero) {
    const auto* row = static_cast<const decltype(zero)*>(scores);
    if (top == INFINITY) return sum_masses(row, size, [=](Vec v) { return masses(v, top); });
    // A banned token weighs 1e-38 here, which is lost in a total of at least 1.
    return sum_masses(row, size, [=](Vec v) { return exp_saturating(v - top); });
  });
}

}  // namespace
}  // namespace steerx::cpu
