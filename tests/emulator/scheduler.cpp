// Runs a launch on the calling thread: one block after another in shuffled order, and within a block
// one fibre for each thread. A fibre runs until it must wait; then a random ready one takes over.
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers of x86-64 and the stack pointer in *from, and restores those of `to`.
// swapcontext would make a system call at every switch.
extern "C" void switch_fibre(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl switch_fibre
  .hidden switch_fibre
switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int kSavedRegisters = 6;
constexpr int kStackWords = 4096 + 40;  // Not a power of two, or every stack's top shares a cache set.

struct Barrier {
  unsigned arrived = 0;
  int line = 0;
  int round = 0;
};

struct Warp {
  Barrier barrier;
  uint64_t values[2][kWarpSize];  // A fast lane writes the next round while slow ones read this one.
};

std::minstd_rand generator;
const char* failure = nullptr;
const std::function<void()>* running_kernel;

alignas(16) void* stacks[kMaxThreads][kStackWords];
void* fibres[kMaxThreads];
void* launcher;
std::vector<unsigned> ready;
unsigned finished;
Barrier block;
Warp warps[kMaxThreads / kWarpSize];

// Leaves `from` for a random ready fibre, or for the launcher when there is none.
void run_another(void** from) {
  if (ready.empty()) return switch_fibre(from, launcher);
  std::swap(ready[generator() % ready.size()], ready.back());
  threadIdx.x = ready.back();
  ready.pop_back();
  if (from != &fibres[threadIdx.x]) switch_fibre(from, fibres[threadIdx.x]);
}

void thread_main() {
  (*running_kernel)();
  ++finished;
  run_another(&fibres[threadIdx.x]);
}

// Returns once the `count` threads from `first` on have all come here from the same source line.
void wait_at(Barrier& barrier, unsigned first, unsigned count, int line) {
  if (barrier.arrived > 0 && barrier.line != line) fail("divergent barrier: threads wait at different lines");
  barrier.line = line;
  if (++barrier.arrived == count) {
    barrier.arrived = 0;
    ++barrier.round;
    for (unsigned thread = first; thread < first + count; ++thread) ready.push_back(thread);
  }
  run_another(&fibres[threadIdx.x]);
}

void run_block() {
  block = {};
  for (Warp& warp : warps) warp.barrier = {};
  finished = 0;
  ready.clear();
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    // One word stays above the entry point, where a call would have left its return address.
    void** entry = &stacks[thread][kStackWords - 2];
    *entry = reinterpret_cast<void*>(thread_main);
    fibres[thread] = entry - kSavedRegisters;
    ready.push_back(thread);
  }
  run_another(&launcher);
  if (!failure && finished < blockDim.x) refuse("divergent barrier: some threads never arrive");
}

}  // namespace

int refuse(const char* reason) {
  failure = reason;
  return 1;
}

void fail(const char* reason) {
  refuse(reason);
  switch_fibre(&fibres[threadIdx.x], launcher);
  __builtin_unreachable();
}

void block_barrier(int line) {
  if (block.arrived + 1 == blockDim.x) order_shared_memory();
  wait_at(block, 0, blockDim.x, line);
}

const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line) {
  if (mask != ~0u) fail("only whole-warp shuffles are emulated");
  const unsigned lane = threadIdx.x % kWarpSize;
  Warp& warp = warps[threadIdx.x / kWarpSize];
  uint64_t* values = warp.values[warp.barrier.round % 2];
  values[lane] = value;
  wait_at(warp.barrier, threadIdx.x - lane, kWarpSize, line);
  return values;
}

int launch(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  if (blocks == 0 || blocks > INT32_MAX) return refuse("invalid launch: the number of blocks");
  if (threads == 0 || threads > kMaxThreads) return refuse("invalid launch: the number of threads");
  if (shared_bytes > kMaxSharedBytes) return refuse("invalid launch: too much shared memory");
  failure = nullptr;
  running_kernel = &kernel;
  gridDim = blocks;
  blockDim = threads;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (unsigned index : order) {
    blockIdx.x = index;
    reset_shared_memory(shared_bytes);
    run_block();
    if (failure) return 1;
  }
  return cudaSuccess;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::failure; }

extern "C" __attribute__((visibility("default"))) void seed_emulator(unsigned seed) {
  emulator::generator.seed(seed);
}
