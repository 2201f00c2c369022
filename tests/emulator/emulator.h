// What the emulator's parts know of each other. Kernels see cuda_runtime.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

constexpr int kWarpSize = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 * 1024;  // More needs an opt-in that the kernels do not make.

// scheduler.cpp
int launch(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel);
int refuse(const char* reason);
[[noreturn]] void fail(const char* reason);  // From a kernel's thread: abandons the launch.
void block_barrier(int line);
const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line);  // Every lane's value.

// shared_memory.cpp
enum Access { kRead, kWrite, kAtomic };
void reset_shared_memory(size_t bytes);
void order_shared_memory();
void check_access(const void* address, size_t bytes, Access access);
void check_aligned(const void* address, size_t bytes);

}  // namespace emulator
