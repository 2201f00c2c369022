// The k best scores of each row, from one pass over it:
//   1. take the maximum of each group of neighbouring scores;
//   2. shortlist the k best groups, which must hold the k best scores, ties included;
//   3. shortlist the k best scores of those groups, and sort them.
// A shortlist comes from bisecting on a threshold with vectorised counts. Unlike a heap's, its cost does
// not depend on the order of the scores.
#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "../common/order.h"
#include "ops.h"
#include "threads.h"

namespace steerx::cpu {
namespace {

int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }
int64_t padded(int64_t size) { return divide_up(size, kBlock) * kBlock; }

template <typename T>
std::unique_ptr<T[]> uninitialized(int64_t size) {
  return std::unique_ptr<T[]>(new T[size]);
}

// The search for a threshold stops once this few values pass it; sorting the extra ones is cheaper.
int64_t few_enough(int64_t k) { return k + k / 4 + 4; }

// Fewer than k values beat the k-th best, and ties with it stop within a block of the k-th entry.
int64_t longest_shortlist(int64_t k) { return 2 * k + kBlock; }

// Where -inf would rank if it were a candidate: just below the lowest float.
constexpr uint32_t kMinusInfinityRank = 0x007fffff;

// How far below the upper bound a probe may go, in ranks. The first probe settles a flat row. The second, at
// a quarter of the top score, usually saves bisecting through the exponents.
uint32_t longest_reach(int step) { return step == 0 ? 1u : step == 1 ? 1u << 24 : UINT32_MAX; }

// Steps 2 and 3 search vocab / group and k * group values, so the group is near sqrt(vocab / k).
// 0 when the k best groups would be most of the row anyway.
int64_t group_size(int64_t vocab, int64_t k) {
  int64_t group = kBlock;
  while (group * group * k < vocab) group *= 2;
  return 2 * k * group <= vocab ? group : 0;
}

// Stable, and descending by the keys' score bits. Returns the buffer that holds the result.
Key* radix_sort(Key* keys, Key* spare, int64_t size) {
  for (int shift = 32; shift < 64; shift += 8) {
    const auto digit = [shift](Key key) { return ~(key >> shift) & 0xff; };
    int32_t starts[256] = {};
    for (int64_t i = 0; i < size; ++i) ++starts[digit(keys[i])];
    if (starts[digit(keys[0])] == size) continue;
    for (int32_t bucket = 0, start = 0; bucket < 256; ++bucket) start += std::exchange(starts[bucket], start);
    for (int64_t i = 0; i < size; ++i) spare[starts[digit(keys[i])]++] = keys[i];
    std::swap(keys, spare);
  }
  return keys;
}

// One thread's buffers, reused from row to row.
class RowSelector {
 public:
  RowSelector(const Kernels& kernels, const SelectArgs& args, int threads)
      : kernels_(kernels),
        args_(args),
        threads_(threads),
        group_(group_size(args.vocab, args.k)),
        groups_(group_ ? divide_up(args.vocab, group_) : 0),
        capacity_(std::min(longest_shortlist(args.k), args.vocab)),
        maxima_(uninitialized<float>(padded(groups_))),
        pool_(uninitialized<float>(group_ ? std::min(capacity_, groups_) * group_ : padded(args.vocab))),
        best_groups_(uninitialized<int32_t>(group_ ? capacity_ : 0)),
        positions_(uninitialized<int32_t>(capacity_)),
        keys_(uninitialized<Key>(2 * capacity_)) {}

  void select(int64_t row) {
    row_ = static_cast<const char*>(args_.scores) + row * args_.row_stride * item_bytes(args_.dtype);
    const int64_t found = group_ ? find_in_best_groups() : find_in_whole_row();
    const Key* keys = sort_keys(found);
    int64_t count = std::min(found, args_.k);
    if (args_.top_p < 1.0f && count > 1) count = nucleus_size(keys, count);

    args_.counts[row] = static_cast<int32_t>(count);
    for (int64_t slot = 0; slot < args_.k; ++slot) {
      const Key key = slot < count ? keys[slot] : kNoKey;
      args_.ids[row * args_.k + slot] = key_id(key);
      args_.top_scores[row * args_.k + slot] = key_score(key);
    }
  }

 private:
  struct Shortlist {
    int64_t size;
    float floor;  // every entry is above it
  };

  const void* score_at(int64_t id) const { return row_ + id * item_bytes(args_.dtype); }

  // Both finders leave keys_ in order of id, with the k best among them, and return how many there are.
  int64_t find_in_whole_row() {
    const int64_t size = padded(args_.vocab);
    kernels_.widen_padded(row_, args_.dtype, args_.vocab, size, pool_.get());
    const int64_t found = shortlist(pool_.get(), size, -INFINITY, positions_.get()).size;
    for (int64_t i = 0; i < found; ++i) keys_[i] = make_key(pool_[positions_[i]], positions_[i]);
    return found;
  }

  int64_t find_in_best_groups() {
    parallel_for(threads_, groups_, [&](int64_t begin, int64_t end) {
      const int64_t size = std::min(end * group_, args_.vocab) - begin * group_;
      kernels_.group_maxima(score_at(begin * group_), args_.dtype, size, group_, &maxima_[begin]);
    });
    std::fill(maxima_.get() + groups_, maxima_.get() + padded(groups_), -INFINITY);
    const Shortlist best = shortlist(maxima_.get(), padded(groups_), -INFINITY, best_groups_.get());

    for (int64_t i = 0; i < best.size; ++i) {
      const int64_t start = best_groups_[i] * group_, size = std::min(group_, args_.vocab - start);
      kernels_.widen_padded(score_at(start), args_.dtype, size, group_, &pool_[i * group_]);
    }
    const int64_t found = shortlist(pool_.get(), best.size * group_, best.floor, positions_.get()).size;
    const int group_bits = __builtin_ctzll(group_);
    for (int64_t i = 0; i < found; ++i) {
      const int64_t position = positions_[i];
      const int64_t id = best_groups_[position >> group_bits] * group_ + (position & (group_ - 1));
      keys_[i] = make_key(pool_[position], id);
    }
    return found;
  }

  // Writes, in order, a short list of positions that includes the k best of the values above `floor`.
  Shortlist shortlist(const float* values, int64_t size, float floor, int32_t* positions) const {
    const int64_t k = args_.k;
    int64_t passing = kernels_.count_above(values, size, floor);
    float tie = floor;
    if (passing > few_enough(k)) {
      float top;
      kernels_.group_maxima(values, DType::kFloat32, size, size, &top);
      // At least k values are above `low`, and fewer than k above `high`.
      uint32_t low = floor == -INFINITY ? kMinusInfinityRank : score_rank(floor);
      uint32_t high = score_rank(top);
      for (int step = 0; passing > few_enough(k) && high - low > 1; ++step) {
        const uint32_t probe = high - std::min(longest_reach(step), (high - low) / 2);
        const int64_t count = kernels_.count_above(values, size, rank_score(probe));
        if (count < k) {
          high = probe;
        } else {
          low = probe;
          floor = rank_score(probe);
          passing = count;
        }
      }
      tie = passing > few_enough(k) ? rank_score(high) : floor;
    }
    return {kernels_.collect_above(values, size, floor, k, tie, positions), floor};
  }

  const Key* sort_keys(int64_t size) {
    constexpr int64_t kShort = 4 * kBlock;  // up to here, size^2 vectorised comparisons beat the radix sort
    Key* sorted = keys_.get() + capacity_;
    if (size > kShort) return radix_sort(keys_.get(), sorted, size);

    float scores[kShort];
    uint8_t ties[kShort] = {};
    for (int64_t i = 0; i < padded(size); ++i) scores[i] = key_score(i < size ? keys_[i] : kNoKey);
    for (int64_t i = 0; i < size; ++i) {
      const int64_t better = kernels_.count_above(scores, padded(size), scores[i]);
      sorted[better + ties[better]++] = keys_[i];
    }
    return sorted;
  }

  int64_t nucleus_size(const Key* keys, int64_t count) const {
    const float top = key_score(keys[0]);
    double total = 0.0;
    if (args_.renormalize) {
      for (int64_t slot = 0; slot < count; ++slot) total += mass(key_score(keys[slot]), top);
    } else {
      total = row_mass(top);
    }
    double before = 0.0;
    int64_t size = 0;
    while (size < count &&
           in_nucleus(size, static_cast<float>(before), static_cast<float>(total), args_.top_p)) {
      before += mass(key_score(keys[size++]), top);
    }
    return size;
  }

  // Summed in fixed parts, so that the cut does not depend on the number of threads.
  double row_mass(float top) const {
    constexpr int64_t kParts = 16;
    const int64_t step = padded(divide_up(args_.vocab, kParts));
    double parts[kParts] = {};
    parallel_for(threads_, divide_up(args_.vocab, step), [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t size = std::min(step, args_.vocab - part * step);
        parts[part] = kernels_.total_mass(score_at(part * step), args_.dtype, size, top);
      }
    });
    return std::accumulate(parts, parts + kParts, 0.0);
  }

  const Kernels& kernels_;
  const SelectArgs& args_;
  const int threads_;  // for the passes over one row
  const int64_t group_, groups_, capacity_;
  const std::unique_ptr<float[]> maxima_, pool_;
  const std::unique_ptr<int32_t[]> best_groups_, positions_;
  const std::unique_ptr<Key[]> keys_;
  const char* row_ = nullptr;
};

}  // namespace

void select_candidates(const Kernels& kernels, const SelectArgs& args, int threads) {
  constexpr int64_t kSlotCost =
      256;  // finding and sorting a candidate takes as long as reading this many scores
  threads = threads_for(args.batch * (args.vocab + kSlotCost * args.k), threads);
  const int threads_in_row = args.batch == 1 ? threads_for(args.vocab, threads) : 1;
  parallel_for(threads, args.batch, [&](int64_t begin, int64_t end) {
    RowSelector selector(kernels, args, threads_in_row);
    for (int64_t row = begin; row < end; ++row) selector.select(row);
  });
}

}  // namespace steerx::cpu
