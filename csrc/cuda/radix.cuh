// Radix search for a floor that leaves the k largest keys, and few more. All threads of a block take part.
#pragma once

#include "../common/order.h"
#include "reduce.cuh"

namespace steerx::cuda {

// A floor may let this many keys too many through. The search then usually ends after two of the eight
// digits, also among the many ties of 16-bit scores.
constexpr int kSpareKeys = 32;
constexpr Key kLowestFloor = kNoKey + 1;
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

struct DigitChoice {
  unsigned digit;
  unsigned above;    // keys with a higher digit, here or in an earlier place
  unsigned through;  // those, and the keys with this digit
};

struct RadixShared {
  alignas(16) unsigned histogram[kDigits];
  DigitChoice choice;
};

// Shares the keys out among the block's threads, with several loads in flight. Skips kNoKey.
template <typename Visit>
__device__ __forceinline__ void for_each_key(const Key* keys, unsigned count, Visit visit) {
  constexpr int kLoads = 4;
  for (unsigned first = threadIdx.x; first < count; first += kLoads * blockDim.x) {
    Key loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned index = first + i * blockDim.x;
      loaded[i] = index < count ? keys[index] : kNoKey;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (loaded[i] != kNoKey) visit(loaded[i]);
    }
  }
}

// One warp finds the digit of the k-th largest key, or 0 if there are fewer, and clears the histogram.
__device__ __forceinline__ void choose_digit(unsigned k, unsigned above, RadixShared& shared) {
  constexpr int kLaneDigits = kDigits / kWarpSize;
  const unsigned lowest = kDigits - (threadIdx.x + 1) * kLaneDigits;  // lane 0 has the highest digits
  unsigned counts[kLaneDigits];
  unsigned total = 0;
#pragma unroll
  for (int i = 0; i < kLaneDigits; ++i) {
    counts[i] = shared.histogram[lowest + i];
    total += counts[i];
  }
  above += warp_running_sum(total) - total;
#pragma unroll
  for (int i = kLaneDigits - 1; i >= 0; --i) {
    const unsigned through = above + counts[i];
    if (above < k && (through >= k || lowest + i == 0)) shared.choice = {lowest + i, above, through};
    shared.histogram[lowest + i] = 0;
    above = through;
  }
}

// Between k and k + kSpareKeys of the keys reach the result, or all if there are fewer than k; kNoKey never
// does. The other keys must be distinct, and written before a barrier.
__device__ __forceinline__ Key find_floor(const Key* keys, unsigned count, unsigned k, RadixShared& shared) {
  if (count <= k + kSpareKeys) return kLowestFloor;
  if (threadIdx.x < kDigits) shared.histogram[threadIdx.x] = 0;
  __syncthreads();
  Key floor = 0;
  unsigned above = 0;
  for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    for_each_key(keys, count, [&](Key key) {
      const Key digit = (key ^ floor) >> shift;  // larger than any digit if an earlier place differs
      if (digit < kDigits) atomicAdd(&shared.histogram[digit], 1u);
    });
    __syncthreads();
    if (threadIdx.x < kWarpSize) choose_digit(k, above, shared);
    __syncthreads();
    const DigitChoice choice = shared.choice;
    floor |= Key{choice.digit} << shift;
    above = choice.above;
    if (choice.through <= k + kSpareKeys) break;
  }
  return floor == kNoKey ? kLowestFloor : floor;
}

// Copies the k largest keys and at most kSpareKeys more to `out`, in any order, and returns their number.
// `copied` is shared memory that holds 0.
__device__ __forceinline__ unsigned copy_largest(const Key* keys, unsigned count, unsigned k, Key* out,
                                                 unsigned& copied, RadixShared& shared) {
  const Key floor = find_floor(keys, count, k, shared);
  for_each_key(keys, count, [&](Key key) {
    if (key >= floor) out[atomicAdd(&copied, 1u)] = key;
  });
  __syncthreads();
  return copied;
}

}  // namespace steerx::cuda
