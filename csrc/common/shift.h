// The per-value formulas of shift_logits. A row takes two reductions over its live slots, then one
// shifted_score for each used slot:
//   1. stats.low, stats.high: the extremes of clamp_value(v); stats.top: fmaxf of top_scores, from -inf
//   2. stats.weight: the sum of slot_weight; stats.weighted: the sum of slot_weight * clamp_value(v)
#pragma once

#include "args.h"
#include "order.h"

namespace steerx {

constexpr float kValueLimit = 1e30f;  // leaves float32 room for differences and sums over a vocabulary
constexpr float kFlatSpan = 1e-8f;    // minmax treats a narrower span as no span

struct ValueStats {
  float low;
  float high;
  float top;
  float weight;
  float weighted;
};

STEERX_FN bool slot_is_used(int64_t slot, int32_t count, int64_t id, int64_t vocab) {
  return slot < count && id >= 0 && id < vocab;
}

// A used slot is live when it takes a share of the normalisation.
STEERX_FN bool value_is_live(float value) { return value == value; }

STEERX_FN float clamp_between(float value, float low, float high) {
  return value < low ? low : value > high ? high : value;
}

STEERX_FN float clamp_value(float value) { return clamp_between(value, -kValueLimit, kValueLimit); }

// Needs stats.high and stats.top.
STEERX_FN float slot_weight(Normalize mode, float value, float top_score, const ValueStats& stats) {
  if (mode == Normalize::kSoftmax) return expf(clamp_value(value) - stats.high);
  return mode == Normalize::kCenter ? mass(top_score, stats.top) : 0.0f;
}

STEERX_FN float normalized_value(Normalize mode, float value, const ValueStats& stats) {
  const float v = clamp_value(value);
  switch (mode) {
    case Normalize::kMinMax:
      return stats.high - stats.low > kFlatSpan ? (v - stats.low) / (stats.high - stats.low) : 0.5f;
    case Normalize::kSoftmax:
      return expf(v - stats.high) / stats.weight;
    case Normalize::kClamp:
      return clamp_between(v, 0.0f, 1.0f);
    case Normalize::kCenter:
      return stats.weight > 0.0f ? v - stats.weighted / stats.weight : v;
    default:
      return v;
  }
}

// A finite score stays finite. Any other score stays as it is, as does one whose shift is NaN (0 * inf).
template <typename T>
STEERX_FN T add_shift(T score, float shift) {
  const float before = to_float(score);
  if (shift != shift || !(fabsf(before) < INFINITY)) return score;
  const float limit = largest_finite(score);
  return from_float<T>(clamp_between(before + shift, -limit, limit));
}

// The output for a used slot, from its token's entry in args.scores.
template <typename T>
STEERX_FN T shifted_score(const ShiftArgs& args, T score, float value, float beta, const ValueStats& stats) {
  if (!value_is_live(value)) return from_float<T>(-INFINITY);
  const float normalized = normalized_value(args.normalize, value, stats);
  return add_shift(score, beta * (args.invert ? 1.0f - normalized : normalized));
}

}  // namespace steerx
