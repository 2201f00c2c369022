// values[slot] = table[ids[slot]] + dot(embeddings[ids[slot]], query), for ids within the vocabulary.
#pragma once

#include "candidate_margins_simd.h"

namespace steerx::cpu {
namespace {

template <typename T, int Slots>
void head_tile(const HeadArgs& args, const float* table, const float* query, const int64_t* ids,
               float* values) {
  const T* rows[Slots];
  float entries[Slots];  // read first, so that their cache misses overlap with the rows'
  for (int s = 0; s < Slots; ++s) {
    rows[s] = static_cast<const T*>(args.embeddings) + ids[s] * args.embedding_stride;
    entries[s] = table[ids[s]];
  }
  dot_tile<Slots, 1>([&](int s) { return rows[s]; }, query, args.hidden,
                     [&](int s, int, float product) { values[s] = product + entries[s]; });
}

void head_values(const HeadArgs& args, const float* table, const float* query, const int64_t* ids,
                 int64_t count, float* values) {
  with_dtype(args.embedding_dtype, [&](auto zero) {
    using T = decltype(zero);
    int64_t slot = 0;
    for (; slot + kSlotTile <= count; slot += kSlotTile)
      head_tile<T, kSlotTile>(args, table, query, ids + slot, values + slot);
    for (; slot < count; ++slot) head_tile<T, 1>(args, table, query, ids + slot, values + slot);
  });
}

}  // namespace
}  // namespace steerx::cpu
