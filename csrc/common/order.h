// The order of candidates and the nucleus rule, shared so that every back end picks the same ids.
#pragma once

#include <math.h>

#include "dtype.h"

namespace steerx {

// A larger key is a better candidate: the higher score, then the lower id.
using Key = uint64_t;
constexpr Key kNoKey = 0;  // below every candidate's key

STEERX_FN bool is_candidate(float score) { return score > -INFINITY; }  // false for NaN too

// Bits that order as the scores do, with -0.0 equal to 0.0; 0 for a score that is no candidate.
STEERX_FN uint32_t score_rank(float score) {
  if (!is_candidate(score)) return 0;
  const uint32_t bits = score == 0.0f ? 0u : float_bits(score);
  return bits & 0x80000000u ? ~bits : bits | 0x80000000u;
}

STEERX_FN float rank_score(uint32_t rank) {
  if (rank == 0) return -INFINITY;
  return bits_float(rank & 0x80000000u ? rank & 0x7fffffffu : ~rank);
}

STEERX_FN Key make_key(float score, int64_t id) {
  return is_candidate(score) ? (Key{score_rank(score)} << 32) | ~static_cast<uint32_t>(id) : kNoKey;
}

// kNoKey decodes to an unused slot: score -inf and id -1.
STEERX_FN float key_score(Key key) { return rank_score(static_cast<uint32_t>(key >> 32)); }
STEERX_FN int64_t key_id(Key key) { return key == kNoKey ? -1 : int64_t{~static_cast<uint32_t>(key)}; }

// A score's softmax weight relative to the highest score, `top`. When that is +inf, the +inf tokens
// weigh 1 each and all others 0.
STEERX_FN float mass(float score, float top) {
  if (!is_candidate(score)) return 0.0f;
  return score == top ? 1.0f : expf(score - top);
}

// Whether the candidate in `slot` is kept, given the mass of the slots before it. For top_p < 1 only.
STEERX_FN bool in_nucleus(int64_t slot, float mass_before, float total_mass, float top_p) {
  return slot == 0 || mass_before < top_p * total_mass;
}

}  // namespace steerx
