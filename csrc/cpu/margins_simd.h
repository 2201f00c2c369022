// margins[slot, probe] = dot(states[slot], weight[probe]) + bias[probe], a tile of both at a time.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace steerx::cpu {
namespace {

// 4 x 3 sums, 3 weights and a state fill AVX2's 16 registers.
constexpr int kSlotTile = 4;
constexpr int kProbeTile = 3;

template <int Slots, int Probes, typename T, typename Load>
STEERX_INLINE void accumulate_margins(Vec (&sums)[Slots][Probes], const T* states, const float* weight,
                                      int64_t hidden, Load load_lanes) {
  Vec weights[Probes];
  for (int p = 0; p < Probes; ++p) weights[p] = load_lanes(weight + p * hidden);
  for (int s = 0; s < Slots; ++s) {
    const Vec state = load_lanes(states + s * hidden);
    for (int p = 0; p < Probes; ++p) sums[s][p] = fma(state, weights[p], sums[s][p]);
  }
}

template <typename T, int Slots, int Probes>
void margin_tile(const MarginsArgs& args, int64_t slot, int64_t probe) {
  const int64_t hidden = args.hidden, whole = hidden / kLanes * kLanes;
  const T* states = static_cast<const T*>(args.states) + slot * hidden;
  const float* weight = args.weight + probe * hidden;
  Vec sums[Slots][Probes] = {};
  if (whole < hidden) {
    accumulate_margins(sums, states + whole, weight + whole, hidden,
                       [=](const auto* from) { return load_partial(from, hidden - whole); });
  }
  for (int64_t i = 0; i < whole; i += kLanes) {
    accumulate_margins(sums, states + i, weight + i, hidden, [](const auto* from) { return load(from); });
  }
#pragma GCC unroll 4  // a loop here would keep the sums in memory
  for (int s = 0; s < Slots; ++s) {
#pragma GCC unroll 4
    for (int p = 0; p < Probes; ++p) {
      const float bias = args.biases ? args.biases[probe + p] : args.bias;
      args.margins[(slot + s) * args.probes + probe + p] = reduce_add(sums[s][p]) + bias;
    }
  }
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
