// Fill or copy a row, then write its candidates. The formulas are in common/shift.h.
#include "../common/shift.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "ops.h"
#include "threads.h"

namespace steerx::cpu {

// malloc maps an output this large afresh on every call, and faulting it in 4 KiB at a time takes many
// times longer than filling it. NumPy gives the same hint for its large arrays.
void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kAlwaysMapped = 32 << 20, kHugePage = 2 << 20;
  if (bytes < kAlwaysMapped) return;
  const int64_t skip = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  madvise(static_cast<char*>(memory) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

namespace {

// `shifts` has room for k floats and their padding.
template <typename T>
void shift_row(const Kernels& kernels, const ShiftArgs& args, int64_t row, float* shifts, int threads) {
  const T* scores = static_cast<const T*>(args.scores) + row * args.row_stride;
  T* out = static_cast<T*>(args.out) + row * args.vocab;
  const int64_t* ids = args.ids + row * args.k;
  const float* values = args.values + row * args.k;
  const int64_t vocab = args.vocab, count = std::clamp<int64_t>(args.counts[row], 0, args.k);
  const auto in_vocab = [vocab](int64_t id) {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(vocab);
  };

  const bool mask = args.mask && std::any_of(ids, ids + count, in_vocab);
  parallel_for(threads, vocab, [&](int64_t begin, int64_t end) {
    if (mask) return kernels.ban(out + begin, args.dtype, end - begin);
    std::copy(scores + begin, scores + end, out + begin);
  });

  for (int64_t slot = 0; slot < count; ++slot) shifts[slot] = in_vocab(ids[slot]) ? values[slot] : NAN;
  std::fill_n(shifts + count, kBlock, NAN);
  const float beta = args.betas ? args.betas[row] : args.beta;
  kernels.values_to_shifts(args, args.top_scores + row * args.k, beta, count, shifts);

  for (int64_t slot = 0; slot < count; ++slot) {
    const int64_t id = ids[slot];
    if (!in_vocab(id)) continue;
    out[id] = value_is_live(values[slot]) ? add_shift(scores[id], shifts[slot]) : from_float<T>(-INFINITY);
  }
}

}  // namespace

void shift_logits(const Kernels& kernels, const ShiftArgs& args, int threads) {
  prefer_huge_pages(args.out, args.batch * args.vocab * item_bytes(args.dtype));
  constexpr int64_t kSlotCost = 16;  // a slot takes as long as copying this many scores
  threads = threads_for(args.batch * (args.vocab + kSlotCost * args.k), threads);
  const int threads_in_row = args.batch == 1 ? threads_for(args.vocab, threads) : 1;
  parallel_for(threads, args.batch, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> shifts(new float[args.k + kBlock]);
    with_dtype(args.dtype, [&](auto zero) {
      for (int64_t row = begin; row < end; ++row) {
        shift_row<decltype(zero)>(kernels, args, row, shifts.get(), threads_in_row);
      }
    });
  });
}

}  // namespace steerx::cpu
