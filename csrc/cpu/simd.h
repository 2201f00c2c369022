// A vector of floats for the instruction set that this translation unit is compiled for (see isa.cpp).
//
// Vec is a compiler vector type, so + - * /, comparisons, ?: and [] work on it. What compilers do not
// reliably turn into the right instruction is a function, defined once per instruction set:
//
//   load(const T*)       kLanes values of any storage type, widened to float; no alignment needed
//   store(T*, v)         the reverse, rounding to nearest even
//   fma(a, b, c)         a * b + c
//   max(a, b)            a > b ? a : b, so a NaN in `a` is dropped
//   above(a, b)          a bit for each lane where a > b
//   reduce_add, reduce_max
#pragma once

#include <math.h>

#include "../common/dtype.h"

#if defined(STEERX_AVX512) && !defined(__clang__)  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#if defined(STEERX_AVX512) || defined(STEERX_AVX2)
#include <immintrin.h>
#endif

#define STEERX_INLINE inline __attribute__((always_inline))

namespace steerx::cpu {
namespace {  // each instruction set keeps its own copy of everything in here

#if defined(STEERX_AVX512)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(STEERX_AVX2)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBitVec = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename V>
STEERX_INLINE V load_bytes(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

STEERX_INLINE Vec broadcast(float x) { return x - Vec{}; }

// GCC gives a memcpy an integer type, and then keeps two copies of an accumulator.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
STEERX_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
STEERX_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

STEERX_INLINE void store(BFloat16* to, Vec v) {
  const BitVec bits = (BitVec)v;
  const BitVec rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  const HalfBitVec halves = __builtin_convertvector(v == v ? rounded : BitVec{} + 0x7fc0u, HalfBitVec);
  memcpy(to, &halves, sizeof halves);
}

#if defined(STEERX_AVX512)

STEERX_INLINE Vec load(const BFloat16* from) {
  return (Vec)((BitVec)_mm512_cvtepu16_epi32(load_bytes<__m256i>(from)) << 16);
}
STEERX_INLINE Vec load(const Float16* from) { return _mm512_cvtph_ps(load_bytes<__m256i>(from)); }
STEERX_INLINE void store(Float16* to, Vec v) {
  const __m256i halves = _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  memcpy(to, &halves, sizeof halves);
}
STEERX_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
STEERX_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
STEERX_INLINE uint32_t above(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
STEERX_INLINE float reduce_add(Vec v) { return _mm512_reduce_add_ps(v); }
STEERX_INLINE float reduce_max(Vec v) { return _mm512_reduce_max_ps(v); }

#elif defined(STEERX_AVX2)

STEERX_INLINE Vec load(const BFloat16* from) {
  return (Vec)((BitVec)_mm256_cvtepu16_epi32(load_bytes<__m128i>(from)) << 16);
}
STEERX_INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(load_bytes<__m128i>(from)); }
STEERX_INLINE void store(Float16* to, Vec v) {
  const __m128i halves = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
  memcpy(to, &halves, sizeof halves);
}
STEERX_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
STEERX_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
STEERX_INLINE uint32_t above(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }
STEERX_INLINE float reduce_add(Vec v) {
  __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  x += _mm_movehl_ps(x, x);
  return x[0] + x[1];
}
STEERX_INLINE float reduce_max(Vec v) {
  __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  x = _mm_max_ps(x, _mm_movehl_ps(x, x));
  return _mm_max_ps(x, _mm_movehdup_ps(x))[0];
}

#else

STEERX_INLINE BitVec widen(const void* from) {
  return __builtin_convertvector(load_bytes<HalfBitVec>(from), BitVec);
}
STEERX_INLINE Vec load(const BFloat16* from) { return (Vec)(widen(from) << 16); }
STEERX_INLINE Vec load(const Float16* from) {  // to_float(Float16) without its branches
  const BitVec bits = widen(from);
  const IntVec magnitude = (IntVec)(bits & 0x7fffu);
  const IntVec normal = (magnitude << 13) + (112 << 23);
  const IntVec subnormal = (IntVec)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  const IntVec wide = (magnitude < 0x0400 ? subnormal : normal) | ((magnitude >= 0x7c00) & 0x7f800000);
  return (Vec)((BitVec)wide | ((bits & 0x8000u) << 16));
}
STEERX_INLINE void store(Float16* to, Vec v) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = from_float<Float16>(v[lane]);
}
STEERX_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
STEERX_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
STEERX_INLINE uint32_t above(Vec a, Vec b) {
  const IntVec bits = (a > b) & IntVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
STEERX_INLINE float reduce_add(Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
STEERX_INLINE float reduce_max(Vec v) {
  v = max(v, Vec{v[2], v[3], v[0], v[1]});
  return v[0] > v[1] ? v[0] : v[1];
}

#endif

// The first `count` (below kLanes) values, then `fill`. Reads nothing past them.
template <typename T>
STEERX_INLINE Vec load_partial(const T* from, int64_t count, float fill = 0.0f) {
  float lanes[kLanes];
  store(lanes, broadcast(fill));
  for (int64_t lane = 0; lane < count; ++lane) lanes[lane] = to_float(from[lane]);
  return load(lanes);
}

template <typename T>
STEERX_INLINE void store_partial(T* to, Vec v, int64_t count) {
  T lanes[kLanes];
  store(lanes, v);
  memcpy(to, lanes, count * sizeof(T));
}

constexpr float kSmallestExponent = -87.0f;  // e to this is still a normal float

// e^x for x <= 0, to a few parts in 10^7, and exactly 1 at 0. Lower x and NaN count as kSmallestExponent.
STEERX_INLINE Vec exp_saturating(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = max(x, broadcast(kSmallestExponent));
  const Vec shifted = fma(x, broadcast(1.44269504f), broadcast(kRound));
  const Vec r = fma(shifted - kRound, broadcast(-0.693147181f), x);          // x = n ln 2 + r
  Vec series = fma(r, broadcast(0.00828929059f), broadcast(0.0418978221f));  // minimax fit of e^r
  series = fma(r, series, broadcast(0.166676521f));
  series = fma(r, series, broadcast(0.499991506f));
  series = fma(r, series, broadcast(0.999999701f));
  series = fma(r, series, broadcast(1.0f));
  return (Vec)((BitVec)series + ((BitVec)shifted << 23));
}

// The same, but exactly 0 for -inf, for NaN and wherever the result would be subnormal.
STEERX_INLINE Vec exp_nonpositive(Vec x) {
  return (Vec)((IntVec)exp_saturating(x) & (x > kSmallestExponent));
}

// Adds up in double now and then: over a vocabulary, a running float sum would swallow the small terms.
class LongSum {
 public:
  STEERX_INLINE void add(Vec v) {
    recent_ += v;
    if (++count_ % 64 != 0) return;
    earlier_ += reduce_add(recent_);
    recent_ = Vec{};
  }
  STEERX_INLINE double total() const { return earlier_ + reduce_add(recent_); }

 private:
  Vec recent_{};
  double earlier_ = 0.0;
  uint32_t count_ = 0;
};

}  // namespace
}  // namespace steerx::cpu
