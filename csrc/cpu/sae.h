// What sae.cpp hands to the kernels of sae_simd.h.
#pragma once

#include "../common/sae_args.h"

namespace steerx::cpu {

// An active latent's row of the decoder, from the task's first column on.
struct SaeTerm {
  const void* row;
  float value;
};

// Terms added in one pass over the sums. A list ends with this many more, which are only prefetched.
constexpr int kSaeTerms = 4;

}  // namespace steerx::cpu
