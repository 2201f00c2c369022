// The three storage types and their conversions to and from float, for host and device.
#pragma once

#include <stdint.h>
#include <string.h>

// Static, because the CPU kernels are compiled once per instruction set: the linker must not pick an
// AVX-512 copy of a shared function for the portable code.
#ifdef __CUDACC__
#define STEERX_FN static __host__ __device__ __forceinline__
#else
#define STEERX_FN static inline
#endif

namespace steerx {

enum class DType : int32_t { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the storage type: with_dtype(dtype, [&](auto zero) { using T = decltype(zero); })
template <typename Body>
static inline auto with_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  return body(float{});
}

STEERX_FN int64_t item_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

STEERX_FN uint32_t float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

STEERX_FN float bits_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

STEERX_FN float to_float(float value) { return value; }

STEERX_FN float to_float(BFloat16 value) { return bits_float(uint32_t{value.bits} << 16); }

STEERX_FN float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t sign = (value.bits & 0x8000u) << 16;
  const uint32_t magnitude = value.bits & 0x7fffu;
  if (magnitude >= 0x7c00u) return bits_float(sign | 0x7f800000u | (magnitude << 13));  // inf, NaN
  if (magnitude < 0x0400u) return bits_float(sign | float_bits(static_cast<float>(magnitude) * 0x1p-24f));
  return bits_float(sign | ((magnitude << 13) + (112u << 23)));  // 112 = the difference in exponent bias
#endif
}

STEERX_FN float round_like(float value, float) { return value; }

STEERX_FN BFloat16 round_like(float value, BFloat16) {
  if (value != value) return BFloat16{0x7fc0};
  const uint32_t bits = float_bits(value);
  return BFloat16{static_cast<uint16_t>((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16)};
}

STEERX_FN Float16 round_like(float value, Float16) {
  const uint32_t sign = (float_bits(value) >> 16) & 0x8000u;
  const uint32_t magnitude = float_bits(value) & 0x7fffffffu;
  uint32_t half;
  if (magnitude >= 0x47800000u) {  // 65536 and above, inf, NaN
    half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  } else if (magnitude < 0x38800000u) {  // subnormal: adding 0.5 rounds to multiples of 2^-24
    half = float_bits(bits_float(magnitude) + 0.5f) - float_bits(0.5f);
  } else {
    half = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  }
  return Float16{static_cast<uint16_t>(sign | half)};
}

// Rounds to nearest, ties to even, as torch does.
template <typename T>
STEERX_FN T from_float(float value) {
  return round_like(value, T{});
}

STEERX_FN float largest_finite(float) { return 0x1.fffffep127f; }
STEERX_FN float largest_finite(BFloat16) { return 0x1.fep127f; }
STEERX_FN float largest_finite(Float16) { return 65504.0f; }

}  // namespace steerx
