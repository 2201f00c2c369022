// Fill or copy a row, then write its candidates. The formulas are in common/shift.h.
#include "../common/shift.h"

#include <algorithm>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {
namespace {

// Calls visit(index into the [batch, k] arrays, id) for each used slot.
template <typename Visit>
void for_used_slots(const ShiftArgs& args, int64_t row, const Visit& visit) {
  const int32_t count = args.counts[row];
  for (int64_t slot = 0; slot < args.k; ++slot) {
    const int64_t index = row * args.k + slot, id = args.ids[index];
    if (slot_is_used(slot, count, id, args.vocab)) visit(index, id);
  }
}

bool has_candidates(const ShiftArgs& args, int64_t row) {
  for (int64_t slot = 0; slot < args.k; ++slot) {
    if (slot_is_used(slot, args.counts[row], args.ids[row * args.k + slot], args.vocab)) return true;
  }
  return false;
}

ValueStats value_stats(const ShiftArgs& args, int64_t row) {
  ValueStats stats{INFINITY, -INFINITY, -INFINITY, 0.0f, 0.0f};
  if (args.normalize == Normalize::kNone || args.normalize == Normalize::kClamp) return stats;
  for_used_slots(args, row, [&](int64_t index, int64_t) {
    if (!value_is_live(args.values[index])) return;
    stats.low = std::min(stats.low, clamp_value(args.values[index]));
    stats.high = std::max(stats.high, clamp_value(args.values[index]));
    stats.top = std::max(stats.top, args.top_scores[index]);
  });
  if (args.normalize == Normalize::kMinMax) return stats;

  double total = 0.0, weighted = 0.0;  // k can be a whole vocabulary, too long for a running float sum
  for_used_slots(args, row, [&](int64_t index, int64_t) {
    if (!value_is_live(args.values[index])) return;
    const double weight = slot_weight(args.normalize, args.values[index], args.top_scores[index], stats);
    total += weight;
    weighted += weight * clamp_value(args.values[index]);
  });
  stats.weight = static_cast<float>(total);
  stats.weighted = static_cast<float>(weighted);
  return stats;
}

template <typename T>
void shift_row(const Kernels& kernels, const ShiftArgs& args, int64_t row, int threads) {
  const T* scores = static_cast<const T*>(args.scores) + row * args.row_stride;
  T* out = static_cast<T*>(args.out) + row * args.vocab;
  const bool mask = args.mask && has_candidates(args, row);
  parallel_for(threads, args.vocab, [&](int64_t begin, int64_t end) {
    if (mask) return kernels.ban(out + begin, args.dtype, end - begin);
    std::copy(scores + begin, scores + end, out + begin);
  });

  const ValueStats stats = value_stats(args, row);
  const float beta = args.betas ? args.betas[row] : args.beta;
  for_used_slots(args, row, [&](int64_t index, int64_t id) {
    out[id] = shifted_score(args, scores[id], args.values[index], beta, stats);
  });
}

}  // namespace

void shift_logits(const Kernels& kernels, const ShiftArgs& args, int threads) {
  constexpr int64_t kSlotCost = 64;  // a slot's scalar formulas take as long as copying this many scores
  threads = threads_for(args.batch * (args.vocab + kSlotCost * args.k), threads);
  const int threads_in_row = args.batch == 1 ? threads_for(args.vocab, threads) : 1;
  with_dtype(args.dtype, [&](auto zero) {
    parallel_for(threads, args.batch, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) shift_row<decltype(zero)>(kernels, args, row, threads_in_row);
    });
  });
}

}  // namespace steerx::cpu
