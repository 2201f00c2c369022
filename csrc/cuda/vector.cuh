// 16-byte loads and stores on rows of any length and alignment. Nothing outside a row is touched.
#pragma once

#include "../common/dtype.h"
#include "launch.cuh"

namespace steerx::cuda {

template <typename T>
constexpr int kWidth = sizeof(uint4) / sizeof(T);

// How many elements `address` lies past a 16-byte boundary.
template <typename T>
__device__ __forceinline__ int misalignment(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(uint4) / sizeof(T);
}

template <typename T>
__device__ __forceinline__ bool is_whole_vector(const T* row, int64_t first, int64_t length) {
  return first >= 0 && first + kWidth<T> <= length && misalignment(row + first) == 0;
}

// Bit i tells whether element first + i is in the row. It spares each element two 64-bit comparisons.
template <typename T>
__device__ __forceinline__ unsigned inside_bits(int64_t first, int64_t length) {
  const auto bits_below = [](int64_t end) {
    return end <= 0 ? 0u : end >= kWidth<T> ? ~0u : (1u << end) - 1;
  };
  return bits_below(length - first) & ~bits_below(-first);
}

// Stays packed until it is used: unpacking would wait for one load before the next could start.
template <typename T>
struct Vector {
  uint4 bits;

  __device__ __forceinline__ T operator[](int index) const {
    T items[kWidth<T>];
    memcpy(items, &bits, sizeof bits);
    return items[index];
  }
};

template <typename T>
__device__ __forceinline__ Vector<T> pack(const T (&items)[kWidth<T>]) {
  Vector<T> vector;
  memcpy(&vector.bits, items, sizeof items);
  return vector;
}

template <typename T>
__device__ __forceinline__ Vector<T> full_vector(float fill) {
  T items[kWidth<T>];
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) items[i] = from_float<T>(fill);
  return pack(items);
}

// The elements of a read-only row from `first` on, with `fill` for those outside [0, length).
template <typename T>
__device__ __forceinline__ Vector<T> load_vector(const T* row, int64_t first, int64_t length, float fill) {
  if (is_whole_vector(row, first, length)) return {__ldg(reinterpret_cast<const uint4*>(row + first))};
  const unsigned inside = inside_bits<T>(first, length);
  T items[kWidth<T>];
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) items[i] = inside >> i & 1 ? row[first + i] : from_float<T>(fill);
  return pack(items);
}

template <typename T>
__device__ __forceinline__ void store_vector(T* row, int64_t first, int64_t length, Vector<T> vector) {
  if (is_whole_vector(row, first, length)) return __stwb(reinterpret_cast<uint4*>(row + first), vector.bits);
  const unsigned inside = inside_bits<T>(first, length);
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) {
    if (inside >> i & 1) row[first + i] = vector[i];
  }
}

// The product of one vector of a state with the weights from `first` on.
template <typename T>
__device__ __forceinline__ float dot(Vector<T> state, const float* weight, int64_t first, int64_t hidden) {
  Vector<float> weights[kWidth<T> / kWidth<float>];
#pragma unroll
  for (int i = 0; i < kWidth<T>; i += kWidth<float>) {
    weights[i / kWidth<float>] = load_vector(weight, first + i, hidden, 0.0f);
  }
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i)
    sum += to_float(state[i]) * weights[i / kWidth<float>][i % kWidth<float>];
  return sum;
}

// Slices start on 16-byte boundaries, so the first may start before the row, and there may be one more.
template <typename T>
constexpr int64_t aligned_slices(int64_t length, int64_t slice) {
  return ceil_div(length + kWidth<T> - 1, slice);
}

}  // namespace steerx::cuda
