// The one vectorised pass of shift.cpp.
#pragma once

#include "simd.h"

namespace steerx::cpu {
namespace {

void ban(void* scores, DType dtype, int64_t size) {
  with_dtype(dtype, [=](auto zero) {
    using T = decltype(zero);
    T* row = static_cast<T*>(scores);
    for (int64_t i = 0; i < size; ++i) row[i] = from_float<T>(-INFINITY);
  });
}

}  // namespace
}  // namespace steerx::cpu
