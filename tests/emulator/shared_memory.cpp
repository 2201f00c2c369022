// A block's shared memory, poisoned at its start and checked at every access.
//
// The kernels are compiled with -fsanitize=thread, which puts a call before each load and store. This
// file takes those calls in place of ThreadSanitizer's library. So a race is found whenever two threads
// touch a word with no barrier between them, whether or not this order of threads spoils the result.
#include "cuda_runtime.h"

// Twice the limit, so that an overrun lands where it is noticed.
uint4 dynamic_shared[2 * emulator::kMaxSharedBytes / sizeof(uint4)];

namespace emulator {
namespace {

constexpr size_t kWordBytes = 4;
constexpr unsigned kSeveralThreads = ~0u;
constexpr int kPoison = 0xFE;  // As a key it beats every ordinary score, and as a count it is huge.

struct Touch {
  uint64_t epoch;
  unsigned thread;
};

uint64_t epoch = 0;  // Counts the stretches between barriers.
uint64_t first_epoch_of_block;
size_t launched_bytes;
Touch last_touches[kMaxSharedBytes / kWordBytes][3];  // [word, Access]

void check_word(Touch (&last)[3], Access access) {
  if (access != kWrite && last[kWrite].epoch < first_epoch_of_block) fail("read of unwritten shared memory");
  for (Access other : {kRead, kWrite, kAtomic}) {
    const bool conflicts = other != access || access == kWrite;
    if (conflicts && last[other].epoch == epoch && last[other].thread != threadIdx.x) {
      fail("race on shared memory: a barrier is missing");
    }
  }
  const bool alone = last[access].epoch != epoch || last[access].thread == threadIdx.x;
  last[access] = {epoch, alone ? threadIdx.x : kSeveralThreads};
}

}  // namespace

void reset_shared_memory(size_t bytes) {
  std::memset(dynamic_shared, kPoison, bytes);
  launched_bytes = bytes;
  first_epoch_of_block = ++epoch;
}

void order_shared_memory() { ++epoch; }

void check_access(const void* address, size_t bytes, Access access) {
  const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(dynamic_shared);
  if (offset >= sizeof dynamic_shared) return;
  if (offset + bytes > launched_bytes) fail("access past the end of shared memory");
  for (size_t word = offset / kWordBytes; word * kWordBytes < offset + bytes; ++word) {
    check_word(last_touches[word], access);
  }
}

void check_aligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fail("misaligned address");
}

}  // namespace emulator

#define ACCESS_HOOKS(bytes)                                                                           \
  void __tsan_read##bytes(void* address) { emulator::check_access(address, bytes, emulator::kRead); } \
  void __tsan_write##bytes(void* address) { emulator::check_access(address, bytes, emulator::kWrite); }

extern "C" {
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) {
  emulator::check_access(address, bytes, emulator::kRead);
}
void __tsan_write_range(void* address, size_t bytes) {
  emulator::check_access(address, bytes, emulator::kWrite);
}
void __tsan_init() {}
}
