// margins[slot, probe] = dot(states[slot], weight[probe]) + bias[probe], a tile of both at a time.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace steerx::cpu {
namespace {

// 4 x 3 sums, 3 weights and a state fill AVX2's 16 registers.
constexpr int kSlotTile = 4;
constexpr int kProbeTile = 3;

// Calls write(s, p, product) with the product of the row at row_of(s) and row p of `weight`.
template <int Slots, int Probes, typename RowOf, typename Write>
STEERX_INLINE void dot_tile(RowOf row_of, const float* weight, int64_t hidden, Write write) {
  Vec sums[Slots][Probes] = {};
  const auto accumulate = [&](int64_t first, auto load_lanes) __attribute__((always_inline)) {
    Vec weights[Probes];
    for (int p = 0; p < Probes; ++p) weights[p] = load_lanes(weight + p * hidden + first);
    for (int s = 0; s < Slots; ++s) {
      const Vec row = load_lanes(row_of(s) + first);
      for (int p = 0; p < Probes; ++p) sums[s][p] = fma(row, weights[p], sums[s][p]);
    }
  };
  const int64_t whole = hidden / kLanes * kLanes;
  if (whole < hidden) accumulate(whole, [=](const auto* from) { return load_partial(from, hidden - whole); });
  for (int64_t i = 0; i < whole; i += kLanes) accumulate(i, [](const auto* from) { return load(from); });
#pragma GCC unroll 4  // a loop here would keep the sums in memory
  for (int s = 0; s < Slots; ++s) {
#pragma GCC unroll 4
    for (int p = 0; p < Probes; ++p) write(s, p, reduce_add(sums[s][p]));
  }
}

template <typename T, int Slots, int Probes>
void margin_tile(const MarginsArgs& args, int64_t slot, int64_t probe) {
  const int64_t hidden = args.hidden;
  const T* states = static_cast<const T*>(args.states) + slot * hidden;
  const auto write = [&](int s, int p, float product) {
    const float bias = args.biases ? args.biases[probe + p] : args.bias;
    args.margins[(slot + s) * args.probes + probe + p] = product + bias;
  };
  dot_tile<Slots, Probes>([=](int s) { return states + s * hidden; }, args.weight + probe * hidden, hidden,
                          write);
}

template <typename T, int Slots>
void margins_of_slots(const MarginsArgs& args, int64_t slot, int64_t probe, int64_t end) {
  for (; probe + kProbeTile <= end; probe += kProbeTile) margin_tile<T, Slots, kProbeTile>(args, slot, probe);
  for (; probe < end; ++probe) margin_tile<T, Slots, 1>(args, slot, probe);
}

// Slots count across the whole batch.
void dot_products(const MarginsArgs& args, int64_t first_slot, int64_t slots) {
  constexpr int64_t kProbeBlock = 4 * kProbeTile;  // these weights stay in the L2 cache while the slots pass
  with_dtype(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t end = first_slot + slots;
    for (int64_t probe = 0; probe < args.probes; probe += kProbeBlock) {
      const int64_t last = probe + kProbeBlock < args.probes ? probe + kProbeBlock : args.probes;
      int64_t slot = first_slot;
      for (; slot + kSlotTile <= end; slot += kSlotTile)
        margins_of_slots<T, kSlotTile>(args, slot, probe, last);
      for (; slot < end; ++slot) margins_of_slots<T, 1>(args, slot, probe, last);
    }
  });
}

}  // namespace
}  // namespace steerx::cpu
