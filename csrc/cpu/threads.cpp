#include "threads.h"

#include <dlfcn.h>

#include <atomic>
#include <exception>

namespace steerx::cpu {
namespace {

template <typename Function>
Function* find_symbol(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Looked up rather than linked: a second runtime beside torch's would start a second pool that spins
// against the first. libgomp and LLVM's libomp both export these.
struct OpenMP {
  using Parallel = void(void (*function)(void*), void* data, unsigned threads, unsigned flags);
  Parallel* parallel = find_symbol<Parallel>("GOMP_parallel");
  int (*thread_index)() = find_symbol<int()>("omp_get_thread_num");
  int (*team_size)() = find_symbol<int()>("omp_get_num_threads");
};

const OpenMP& openmp() {
  static const OpenMP runtime;
  return runtime;
}

struct Job {
  int64_t count;
  RangeFunction function;
  const void* context;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

void run_share(void* data) {
  Job& job = *static_cast<Job*>(data);
  const int64_t index = openmp().thread_index(), team = openmp().team_size();
  const int64_t begin = job.count * index / team, end = job.count * (index + 1) / team;
  try {
    if (begin < end) job.function(job.context, begin, end);
  } catch (...) {
    if (!job.failed.exchange(true)) job.error = std::current_exception();
  }
}

}  // namespace

bool has_openmp() { return openmp().parallel && openmp().thread_index && openmp().team_size; }

void run_in_parallel(int threads, int64_t count, RangeFunction function, const void* context) {
  if (!has_openmp()) return function(context, 0, count);
  Job job{count, function, context};
  openmp().parallel(run_share, &job, static_cast<unsigned>(threads), 0);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace steerx::cpu
