// The AVX-512 intrinsics that csrc/cpu/simd.h uses, in plain C++, so that the 16-lane kernels can be tested
// on a processor without them.
#pragma once

#include "common/dtype.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));

enum { _MM_FROUND_TO_NEAREST_INT = 0, _CMP_GT_OQ = 30 };

static inline __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }

static __attribute__((noinline)) __m512 _mm512_cvtph_ps(__m256i a) {
  __m512 result{};
  for (int i = 0; i < 16; ++i) result[i] = steerx::to_float(steerx::Float16{a[i]});
  return result;
}

static __attribute__((noinline)) __m256i _mm512_cvtps_ph(__m512 a, int) {
  __m256i result{};
  for (int i = 0; i < 16; ++i) result[i] = steerx::from_float<steerx::Float16>(a[i]).bits;
  return result;
}

static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { return a * b + c; }

static __attribute__((noinline)) __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }

static __attribute__((noinline)) uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] > b[i]) << i;
  return mask;
}

static __attribute__((noinline)) float _mm512_reduce_add_ps(__m512 a) {
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) a[i] += a[i + half];
  }
  return a[0];
}

static __attribute__((noinline)) float _mm512_reduce_max_ps(__m512 a) {
  for (int i = 1; i < 16; ++i) a[0] = a[0] > a[i] ? a[0] : a[i];
  return a[0];
}
