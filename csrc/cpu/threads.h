// Work sharing on torch's own OpenMP threads.
#pragma once

#include <stdint.h>

namespace steerx::cpu {

using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end);

// Whether the process has an OpenMP runtime. Without one, everything runs on the calling thread.
bool has_openmp();

void run_in_parallel(int threads, int64_t count, RangeFunction function, const void* context);

// Splits [0, count) into one contiguous range a thread and calls body(begin, end) on each. `threads` is
// torch.get_num_threads(), or 1 for small work: libgomp stops and restarts threads when a team changes size.
// An exception in `body` is rethrown here.
template <typename Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  if (threads <= 1 || count <= 1) return body(int64_t{0}, count);
  const RangeFunction call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_in_parallel(threads, count, call, &body);
}

// Below this many elements, starting and joining a team costs more than it saves on a simple pass.
constexpr int64_t kParallelElements = 48 * 1024;

inline int threads_for(int64_t elements, int threads) { return elements >= kParallelElements ? threads : 1; }

}  // namespace steerx::cpu
