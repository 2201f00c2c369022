// The passes of shift_logits.cpp: the formulas of common/shift.h, a vector of slots at a time.
#pragma once

#include "../common/shift.h"
#include "kernels.h"
#include "select_candidates_simd.h"

namespace steerx::cpu {
namespace {

void ban(void* scores, DType dtype, int64_t size) {
  with_dtype(dtype, [=](auto zero) {
    using T = decltype(zero);
    T* row = static_cast<T*>(scores);
    for (int64_t i = 0; i < size; ++i) row[i] = from_float<T>(-INFINITY);
  });
}

// Keeps NaN.
STEERX_INLINE Vec clamp_between(Vec v, float low, float high) {
  return -max(broadcast(-high), -max(broadcast(low), v));
}

// The top scores of the live slots among kLanes from `slot`, and -inf for the others.
STEERX_INLINE Vec live_top_scores(const float* top_scores, int64_t slot, int64_t size, Vec values) {
  const Vec scores =
      slot + kLanes <= size ? load(top_scores + slot) : load_partial(top_scores + slot, size - slot);
  return values == values ? max(scores, broadcast(-INFINITY)) : broadcast(-INFINITY);
}

float expected_value(const float* values, const float* top_scores, int64_t size) {
  Vec tops = broadcast(-INFINITY);
  for (int64_t i = 0; i < size; i += kLanes)
    tops = max(live_top_scores(top_scores, i, size, load(values + i)), tops);
  const float top = reduce_max(tops);
  if (!is_candidate(top)) return 0.0f;
  LongSum total, weighted;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(values + i), weight = masses(live_top_scores(top_scores, i, size, v), top);
    total.add(weight);
    weighted.add(v == v ? weight * v : Vec{});
  }
  return static_cast<float>(weighted.total() / total.total());
}

void values_to_shifts(const ShiftArgs& args, const float* top_scores, float beta, int64_t size,
                      float* values) {
  const auto update = [=](auto function) {
    for (int64_t i = 0; i < size; i += kLanes) store(values + i, function(load(values + i)));
  };
  const auto finish = [&, invert = args.invert](auto normalized) {
    update([=](Vec v) { return beta * (invert ? 1.0f - normalized(v) : normalized(v)); });
  };

  Vec highs = broadcast(-INFINITY), negated_lows = highs;
  update([&](Vec v) {
    v = clamp_between(v, -kValueLimit, kValueLimit);
    highs = max(v, highs);
    negated_lows = max(-v, negated_lows);
    return v;
  });
  const float high = reduce_max(highs), low = -reduce_max(negated_lows);

  switch (args.normalize) {
    case Normalize::kMinMax:
      return finish(
          [=](Vec v) { return high - low > kFlatSpan ? (v - low) / (high - low) : broadcast(0.5f); });
    case Normalize::kSoftmax: {
      LongSum sum;
      update([&](Vec v) {
        const Vec weight = exp_nonpositive(v - high);
        sum.add(weight);
        return weight;
      });
      return finish([total = static_cast<float>(sum.total())](Vec weight) { return weight / total; });
    }
    case Normalize::kClamp:
      return finish([](Vec v) { return clamp_between(v, 0.0f, 1.0f); });
    case Normalize::kCenter:
      return finish([mean = expected_value(values, top_scores, size)](Vec v) { return v - mean; });
    default:
      return finish([](Vec v) { return v; });
  }
}

}  // namespace
}  // namespace steerx::cpu
